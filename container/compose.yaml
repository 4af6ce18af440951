# llama-swap and the sidecar's daemon. Put llama-swap's config in ./config/config.yaml, then: docker compose up -d
name: llama-swap

x-common: &common
  image: llama-swap-sidecar
  pull_policy: never
  restart: unless-stopped
  user: "0:0"  # Docker's socket gives root's powers in any case
  pid: host  # NVML names processes by the host's PIDs
  network_mode: host  # engines are reached at the ports that they publish
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all  # with fewer, the cards here are not numbered as a sibling's `--gpus` numbers them
            capabilities: [gpu]
  environment:
    SIDECAR_SWAP_CONFIG: /config/config.yaml
    SIDECAR_CONFIG: /etc/llama-swap-sidecar/config.yaml
  volumes:
    - ./config:/config:ro  # the folder: a mounted file keeps its old content after a save by rename
    - ./sidecar.yaml:/etc/llama-swap-sidecar/config.yaml:ro
    - /var/lib/llama-swap-sidecar:/var/lib/llama-swap-sidecar  # `host_state_dir` names the left side
    - /var/run/docker.sock:/var/run/docker.sock  # only for engines in sibling containers

services:
  llama-swap:
    <<: *common
    build:
      context: ..
      dockerfile: container/Containerfile
    command: ["-listen", "127.0.0.1:8080"]
  sidecar:
    <<: *common
    entrypoint: ["sidecar", "serve"]
    depends_on: [llama-swap]
    healthcheck:
      test: ["CMD", "curl", "--fail", "--silent", "http://127.0.0.1:9477/healthz"]
