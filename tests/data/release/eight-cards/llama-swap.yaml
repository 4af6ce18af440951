startPort: 24100
macros:
  vllm: /srv/llama-hosts/host/venv/bin/vllm serve
  models: /srv/llama-hosts/host/models
models:
  big:
    cmd: ${vllm} ${models}/big --port ${PORT} -tp 8 --gpu-memory-utilization 0.9
    env: [SIM_STEP_SECONDS=1]
