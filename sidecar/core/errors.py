"""The error for bad usage or input."""


class InputError(Exception):
    """Bad usage or input. The message names the cause; the commands print it and exit with status 2."""
