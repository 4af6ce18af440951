# Alert rules for any number of hosts. They expect a scrape job named llama-swap-sidecar:
#
#   rule_files: [prometheus-rules.yaml]
#   scrape_configs:
#     - job_name: llama-swap-sidecar
#       authorization: {credentials_file: /etc/prometheus/sidecar-token}
#       static_configs:
#         - targets: ["gpu-1:9477", "gpu-2:9477"]
#
# The sidecar has already waited out warm-ups and swaps, so its own alerts need no `for`.
groups:
  - name: llama-swap-sidecar
    rules:
      - alert: SidecarDown
        expr: up{job="llama-swap-sidecar"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sidecar on {{ $labels.instance }} does not answer."
          description: "Launches are still corrected, but nothing is learned and no alert is raised."

      - alert: SidecarCannotReadGpus
        expr: sidecar_sampling_stalled == 1 or sidecar_nvml_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The GPUs of {{ $labels.instance }} cannot be read."
          description: "Run `sidecar doctor` there. A hung or upgraded driver needs a reboot."

      - alert: SidecarGpuLost
        expr: sidecar_alerts{kind="gpu_lost"} > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is lost."
          description: "Look for an Xid in the kernel's log."

      - alert: SidecarLaunchFailed
        expr: sum by (job, instance, model) (sidecar_alerts{kind="launch_failed"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} failed on {{ $labels.instance }}."
          description: "`sidecar why {{ $labels.model }}` gives the cause."

      - alert: SidecarMemoryRunningOut
        expr: sidecar_alerts{kind=~"growth|low_headroom"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} may run out of GPU memory on {{ $labels.instance }} ({{ $labels.kind }})."
          description: "`sidecar status` gives the figures and the cure."

      - alert: SidecarMemoryWasted
        expr: sidecar_alerts{kind=~"orphan|intruder|stray_context|sleep_residue|spill|imbalance|degraded"} > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "GPU memory on {{ $labels.instance }} is not where it should be ({{ $labels.kind }})."
          description: "`sidecar status` names the holder and the cure."

      - alert: SidecarConfigInvalid
        expr: sidecar_alerts{kind="config_invalid"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The sidecar on {{ $labels.instance }} cannot use a config or its state folder."
          description: "`sidecar status` names the file and the fault."

      - alert: SidecarCannotReachLlamaSwap
        expr: sidecar_swap_connected == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The sidecar on {{ $labels.instance }} cannot ask llama-swap."
          description: "The cause of a failed start will be missing. `sidecar doctor` checks the URL and the key."

      - alert: SidecarWebhookFailing
        expr: sum by (job, instance) (increase(sidecar_webhook_posts_total{result!="delivered"}[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: "Alerts from {{ $labels.instance }} do not reach its webhook."
          description: "The sidecar's log gives the cause."

      - record: instance:sidecar_gpu_wasted_bytes:sum
        expr: sum by (job, instance) (sidecar_gpu_share_bytes{kind=~"stray|orphan|idle"})
