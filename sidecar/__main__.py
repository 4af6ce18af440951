"""The `sidecar` command."""

import sys


def main() -> int:
    # The wrapper is in front of every launch, so it must not depend on the rest of the command line.
    words, at = sys.argv[1:], 0
    while at < len(words) and words[at].partition("=")[0] in ("--config", "--swap-config"):
        at += 1 if "=" in words[at] else 2
    if words[at : at + 1] == ["exec"] and words[at + 1 : at + 2] not in (["-h"], ["--help"]):
        from sidecar.preflight import wrapper

        return wrapper.main(words[:at] + words[at + 1 :])
    from sidecar.cli.main import run

    return run(words)


if __name__ == "__main__":
    sys.exit(main())
