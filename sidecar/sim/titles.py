"""Renaming this process, as `setproctitle` does for vLLM."""

import ctypes
import os

_PR_SET_NAME = 15


def set_title(title: str) -> None:
    """Sets the kernel's short name, and overwrites the command line."""
    libc, text = ctypes.CDLL(None), os.fsencode(title)
    with open("/proc/self/cmdline", "rb") as file:
        room = len(file.read())
    ctypes.memmove(ctypes.c_void_p.in_dll(libc, "program_invocation_name"), text[: room - 1].ljust(room, b"\0"), room)
    libc.prctl(_PR_SET_NAME, text, 0, 0, 0)


def idle_as(title: str) -> None:
    """Takes the title, says so on stdout, and stays until stdin closes."""
    set_title(title)
    os.write(1, b"\n")
    os.read(0, 1)
