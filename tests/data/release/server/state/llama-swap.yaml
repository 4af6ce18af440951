# Derived by llama-swap-sidecar. Edit the source instead: changes here are overwritten.
# Source file: /srv/llama-hosts/llama-swap.yaml
startPort: 24100
macros:
  vllm: /srv/llama-hosts/host/venv/bin/vllm serve
  models: /srv/llama-hosts/host/models
models:
  edge:
    cmd: /srv/llama-hosts/state/sidecar-launch --config /srv/llama-hosts/settings.yaml --model edge --

      ${vllm} ${models}/edge --port ${PORT} --gpu-memory-utilization 0.9889
    env:
      - "SIM_LOAD_MIB=151,224,454"
  pair:
    cmd: /srv/llama-hosts/state/sidecar-launch --config /srv/llama-hosts/settings.yaml --model pair --

      ${vllm} ${models}/pair --port ${PORT} -tp 2 --gpu-memory-utilization 0.98
    env:
      - SIM_STRAY_MIB=600
      - SIM_STEP_SECONDS=1
  clean:
    cmd: /srv/llama-hosts/state/sidecar-launch --config /srv/llama-hosts/settings.yaml --model clean --

      ${vllm} ${models}/clean --port ${PORT}
    env:
      - CUDA_VISIBLE_DEVICES=1
