"""The `sprag` command."""

import sys


def main() -> None:
    # Other agents wait for `sprag hook` before each call, so it doesn't load the rest of the command line.
    if sys.argv[1:] == ["hook"]:
        from sprag.ratchet.hook import main as command
    else:
        from sprag.cli import main as command
    command()


if __name__ == "__main__":
    main()
