"""The detectors of alerts, and the monitor that runs them. `docs/architecture.md` says how to add one."""
