# Derived by llama-swap-sidecar. Edit the source instead: changes here are overwritten.
# Source file: /srv/llama-hosts/llama-swap.yaml
startPort: 24100
macros:
  vllm: /srv/llama-hosts/host/venv/bin/vllm serve
  models: /srv/llama-hosts/host/models
models:
  chat:
    cmd: /srv/llama-hosts/state/sidecar-launch --config /srv/llama-hosts/settings.yaml --model chat --

      ${vllm} ${models}/chat --port ${PORT} --gpu-memory-utilization 0.92
    aliases:
      - gpt-4o-mini
  small:
    cmd: /srv/llama-hosts/state/sidecar-launch --config /srv/llama-hosts/settings.yaml --model small --

      ${vllm} ${models}/small --port ${PORT} --gpu-memory-utilization 0.4
  huge:
    cmd: /srv/llama-hosts/state/sidecar-launch --config /srv/llama-hosts/settings.yaml --model huge --

      ${vllm} ${models}/huge --port ${PORT}
