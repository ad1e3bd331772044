"""Telling the model when the sandbox caused a failure, so that it doesn't hunt for a bug that isn't there."""

import os
import re
from pathlib import Path

from sprag.core.protocols import Output
from sprag.util.paths import inside
from sprag.workspace.boundary import OFFLINE, REFUSAL, Policy, likely_path

_SOCKETS = r"socket|listen|connect|bind|urlopen|/dev/tcp|/dev/udp"
_MISSING = re.compile(
    r"(?<![\w.])((?:\.\.)?/[^\s:'\"]+)['\"]?: (?:\[Errno 2\] )?(?:No such file|Directory nonexistent)"
    r"|No such file or directory: '(/[^']+)'"
)
DENIED = (
    "The sandbox may have caused this. Commands can write only in {places}. "
    "The user's other files and secrets are hidden. The harness's own files (such as AGENTS.md) "
    "can't be changed, nor the folders that hold them moved."
)
OUTSIDE = "{path} is outside the sandbox. Commands start in the workspace, so use a relative path, such as {name}"
NO_NETWORK = "The sandbox has no network. If the command needs it, call again with network=true."
NO_LOOPBACK = (
    "Under Landlock even a loopback server counts as network. Installing bubblewrap cures that: tell the user."
)
_NOT_STARTED = re.compile(r"^bash: line \d+: (.{1,250}): Permission denied$", re.MULTILINE)


def explain_denials(output: Output, policy: Policy, root: Path, home: Path, *, has_loopback: bool) -> list[str]:
    text = output.text[:5000] + output.text[5000:][-5000:]
    refusal = _NOT_STARTED.search(text) if output.exit_code == 126 else None
    # A script that isn't executable is refused outside the sandbox too.
    if refusal and os.path.isfile(root / refusal[1]) and not os.access(root / refusal[1], os.X_OK):
        text = text.replace(refusal[0], "")
    denied = re.search(REFUSAL, text)
    no_sockets = not has_loopback and denied and re.search(_SOCKETS, text, re.IGNORECASE)
    if not policy.network and (no_sockets or re.search(OFFLINE, text)):
        return [NO_NETWORK if has_loopback else f"{NO_NETWORK} {NO_LOOPBACK}"]
    missing = [Path(os.path.normpath(root / (first or second))) for first, second in _MISSING.findall(text)]
    unseen = [
        path for path in missing if inside(path, [home]) or not inside(path, [*policy.writable, *policy.readable])
    ]
    if denied or any(inside(path, [home]) or os.path.lexists(path) for path in unseen):
        return [DENIED.format(places=f"{root} and $TMPDIR" if root in policy.writable else "$TMPDIR")]
    return [OUTSIDE.format(path=unseen[0], name=likely_path(unseen[0], root))] if unseen else []
