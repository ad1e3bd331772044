"""A quick look at a line of shell, with no parser."""

import re


def unquoted(line: str) -> str:
    """The line in lower case and without its quoting. It holds every word that the line's commands have."""
    return re.sub(r"""\\\n|["'\\]""", "", line).lower()
