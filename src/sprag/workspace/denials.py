"""Telling the model when the sandbox caused a failure, so that it doesn't hunt for a bug that isn't there."""

import os
import re
from pathlib import Path

from sprag.core.paths import inside
from sprag.core.protocols import Output
from sprag.workspace.boundary import Policy, meant
from sprag.workspace.sandbox import Tier

_DENIED = r"Read-only file system|Permission denied|Operation not permitted|Device or resource busy|EACCES|EROFS"
_OFFLINE = (
    r"Network is unreachable|failure in name resolution|Could not resolve|Name or service not known|EAI_AGAIN|"
    r"ENOTFOUND|ENETUNREACH|Connection refused|Failed to connect|Couldn't connect|Could not connect|dns error|"
    r"Temporary failure resolving|nodename nor servname"
)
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


def explain_denials(output: Output, tier: Tier, policy: Policy, root: Path, home: Path) -> list[str]:
    text = output.text[:5000] + output.text[5000:][-5000:]
    # A shell line can succeed as a whole although one of its commands was refused.
    if tier.name == "off" or (output.exit_code == 0 and not re.search(rf"^\w+: .*({_DENIED}|{_OFFLINE})", text, re.M)):
        return []
    denied = re.search(_DENIED, text)
    no_sockets = not tier.has_loopback and denied and re.search(_SOCKETS, text, re.IGNORECASE)
    if not policy.network and (no_sockets or re.search(_OFFLINE, text)):
        return [NO_NETWORK if tier.has_loopback else f"{NO_NETWORK} {NO_LOOPBACK}"]
    missing = [Path(os.path.normpath(root / (first or second))) for first, second in _MISSING.findall(text)]
    unseen = [
        path for path in missing if inside(path, [home]) or not inside(path, [*policy.writable, *policy.readable])
    ]
    if denied or any(inside(path, [home]) or os.path.lexists(path) for path in unseen):
        return [DENIED.format(places=f"{root} and $TMPDIR" if root in policy.writable else "$TMPDIR")]
    return [OUTSIDE.format(path=unseen[0], name=meant(unseen[0], root))] if unseen else []
