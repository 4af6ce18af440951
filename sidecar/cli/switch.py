"""The off switch, in each state folder that launches on this host may use."""

import os

from sidecar.cli.output import warn
from sidecar.core import paths
from sidecar.install.systemd import Manager
from sidecar.state.signals import set_enabled


def switch(*, enabled: bool, message: str) -> int:
    """Prints `message` only if it holds for the system service too. Returns the exit status."""
    own = paths.state_dir()
    set_enabled(own, enabled)
    if not os.environ.get("SIDECAR_STATE_DIR") and own != paths.SYSTEM_STATE and os.path.isdir(paths.SYSTEM_STATE):
        # The system service runs as llama-swap's user, who is not the one asking.
        if os.access(paths.SYSTEM_STATE, os.W_OK):
            set_enabled(paths.SYSTEM_STATE, enabled)
        elif os.path.exists(Manager("/", for_user=False).service_path()):
            warn("this reached only your own launches; for those of the system service, run it with sudo")
            return 1
    print(message)
    return 0
