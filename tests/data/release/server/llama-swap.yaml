startPort: 24100
macros:
  vllm: /srv/llama-hosts/host/venv/bin/vllm serve
  models: /srv/llama-hosts/host/models
models:
  edge:  # runs out of memory under load
    cmd: ${vllm} ${models}/edge --port ${PORT} --gpu-memory-utilization 0.9889
    env: ["SIM_LOAD_MIB=151,224,454"]
  pair:  # has stray contexts that no guard removes
    cmd: ${vllm} ${models}/pair --port ${PORT} -tp 2 --gpu-memory-utilization 0.98
    env: [SIM_STRAY_MIB=600, SIM_STEP_SECONDS=1]
  clean:
    cmd: ${vllm} ${models}/clean --port ${PORT}
    env: [CUDA_VISIBLE_DEVICES=1]
