"""The one error that users are meant to read."""


class InputError(Exception):
    """Bad usage or input. The message names the cause; the commands print it and exit with status 2."""
