startPort: 24100
macros:
  vllm: /srv/llama-hosts/host/venv/bin/vllm serve
  models: /srv/llama-hosts/host/models
models:
  chat:
    cmd: ${vllm} ${models}/chat --port ${PORT} --gpu-memory-utilization 0.92
    aliases: [gpt-4o-mini]
  small:
    cmd: ${vllm} ${models}/small --port ${PORT} --gpu-memory-utilization 0.4
  huge:
    cmd: ${vllm} ${models}/huge --port ${PORT}
