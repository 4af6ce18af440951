"""A simulated vLLM 0.20: its processes, memory rules, log lines and routes. Standard library only."""
