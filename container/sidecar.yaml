# The state folder as the host names it. Sibling containers mount the guard from there.
host_state_dir: /var/lib/llama-swap-sidecar
