"""Telling old code that git brought back from new code."""

import re
from collections.abc import Callable, Sequence

from sprag.core.commands import plain_commands
from sprag.core.effects import Effect
from sprag.core.guard import Hit

_RESTORING = re.compile(r"git (checkout|restore|switch|stash|merge|revert|reset|cherry-pick|pull|rebase|show)\b")
_MOST_LOOKUPS = 500


def not_restored(hits: Sequence[Hit], effect: Effect, was_there: Callable[[str, str], bool]) -> list[Hit]:
    """Drop the lines that git put back. `was_there(path, line)` says if that file had the line before the run."""
    if not hits or not any(map(_RESTORING.match, plain_commands(effect.command))):
        return list(hits)
    old = [hit for hit in hits[:_MOST_LOOKUPS] if hit.path and hit.line and was_there(hit.path, hit.line)]
    return [hit for hit in hits if hit not in old]
