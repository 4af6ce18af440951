"""The off switch, in each state folder that launches on this host may use."""

import os
import sys

from sidecar.core import paths
from sidecar.state.signals import set_enabled


def switch(*, enabled: bool) -> None:
    own = paths.state_dir()
    set_enabled(own, enabled)
    if os.environ.get("SIDECAR_STATE_DIR") or own == paths.SYSTEM_STATE or not os.path.isdir(paths.SYSTEM_STATE):
        return
    # The system service runs as llama-swap's user, who is not the one asking.
    if os.access(paths.SYSTEM_STATE, os.W_OK):
        set_enabled(paths.SYSTEM_STATE, enabled)
    else:
        print("sidecar: this does not reach the system service; run it with sudo for that", file=sys.stderr)
