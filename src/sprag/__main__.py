"""The `sprag` command."""

import sys


def main() -> None:
    # Other agents wait for `sprag hook` before each call, so it loads only what the call needs.
    if sys.argv[1:] != ["hook"]:
        from sprag import cli

        cli.main()
        return
    from sprag.ratchet.shortcut import is_passed

    if not is_passed(payload := sys.stdin.buffer.read()):
        from sprag.ratchet.hook import reply_to

        reply_to(payload)


if __name__ == "__main__":
    main()
