# Derived by llama-swap-sidecar. Edit the source instead: changes here are overwritten.
# Source file: /srv/llama-hosts/llama-swap.yaml
startPort: 24100
macros:
  vllm: /srv/llama-hosts/host/venv/bin/vllm serve
  models: /srv/llama-hosts/host/models
models:
  big:
    cmd: /srv/llama-hosts/state/sidecar-launch --config /srv/llama-hosts/settings.yaml --model big --

      ${vllm} ${models}/big --port ${PORT} -tp 8 --gpu-memory-utilization 0.9
    env:
      - SIM_STEP_SECONDS=1
