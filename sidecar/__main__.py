"""The `sidecar` command."""

import sys


def main() -> int:
    # The wrapper is in front of every launch, so it must not wait for the rest of the command line to be built.
    if sys.argv[1:2] == ["exec"] and sys.argv[2:3] not in (["-h"], ["--help"]):
        from sidecar.preflight import wrapper

        return wrapper.main(sys.argv[2:])
    from sidecar.cli.main import run

    return run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
