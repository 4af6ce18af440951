# Settings for llama-swap-sidecar. The file is optional, and so is every key.
# Keep it at ~/.config/llama-swap-sidecar/config.yaml or /etc/llama-swap-sidecar/config.yaml, or name it with --config
# or SIDECAR_CONFIG. Keys that are not commented out show their defaults. Relative paths start at this file's folder.

# observe: report, and change nothing.
# fit:     lower a value that would fail; never go above yours, or above the engine's default.
# max:     the highest safe value, less room for the models that may run beside this one.
mode: fit

# Hold each model to a share of its cards, so that those which are meant to run beside it can start too.
share: true

# The vLLM plugin that removes stray CUDA contexts, and lowers the value of a script or a Compose service from inside.
# auto: pin where vLLM has third-party plugins, and release too once strays are on record.
# pin:  each worker selects its own GPU before other plugins run.
# full: pin, and have the API server and the engine core drop contexts that hold nothing.
# off:  never. With any other value, a launch also gets the rescue or a cap where it may need one.
guard: auto

# Measure CUDA's and NCCL's overhead when no result is cached. With false, plans use estimates.
probe: true
# Seconds after which a probe is given up.
probe_timeout: 30

# Memory to leave free, on top of what is in use, for a desktop or another program that will grow.
# By GPU, numbered as nvidia-smi numbers them.
# reserve: {0: 1.5GiB}

# llama-swap's -config and -config-dir. Without them, those of the running llama-swap are used.
# swap_config: /etc/llama-swap/config.yaml
# swap_config_dir: /etc/llama-swap/models.d
# Where the derived config is written. The default is llama-swap.yaml in the state folder.
# derived_config: /var/lib/llama-swap-sidecar/llama-swap.yaml

# Where the daemon reaches llama-swap. The default is the running llama-swap's -listen address.
# swap_url: http://127.0.0.1:8080
# Its key. The default is the first of apiKeys in its config.
# swap_api_key: change-me
# Its certificate, or that of its authority, to trust beside the system's. The default is its -tls-cert-file.
# swap_certificate: /etc/llama-swap/cert.pem

# The daemon's address. Any address but loopback needs a token.
listen: 127.0.0.1:9477
# What clients must send as `Authorization: Bearer`. SIDECAR_TOKEN can hold it instead.
# token: change-me
# Gets a JSON POST when an alert opens or closes.
# webhook: http://127.0.0.1:9000/gpu-alerts
# End processes that a recorded launch has left behind. Nothing else is ever killed.
end_orphans: false
# Seconds between samples of the GPUs. A start is sampled faster.
sample_interval: 2
# Days to keep closed alerts and launches. A model's last 20 launches stay, since plans learn from them.
keep_days: 90

# If the sidecar runs in a container: its state folder's path on the host, so that the guard can be mounted into
# engines' containers.
# host_state_dir: /srv/llama-swap-sidecar

# By model ID.
# models:
#   chat:
#     # In place of the global keys. A reserve replaces the global one GPU by GPU.
#     mode: max
#     guard: full
#     probe: false
#     share: false
#     reserve: {1: 512MiB}
#   started-by-a-script:
#     # What the command hides.
#     engine: vllm               # vllm, sglang, llama.cpp, other or unknown
#     version: 0.20.2            # used where the installation cannot be found
#     gpus: [0, 1]               # in rank order; [] if it uses none
#     model_path: /models/chat   # the model's folder on this host
#     # How the script takes the memory fraction: one of the two.
#     value_env: GPU_MEM
#     value_flag: --gpu-mem
