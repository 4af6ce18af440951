"""The `sidecar` command."""

import sys

from sidecar.core.invocation import exec_arguments


def main() -> int:
    # The wrapper is in front of every launch, so it must not depend on the rest of the command line.
    words = sys.argv[1:]
    arguments = exec_arguments(words)
    if arguments is not None and words[words.index("exec") + 1 :][:1] not in (["-h"], ["--help"]):
        from sidecar.preflight import wrapper

        return wrapper.main(arguments)
    from sidecar.cli.main import run

    return run(words)


if __name__ == "__main__":
    sys.exit(main())
