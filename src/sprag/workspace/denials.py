"""Telling the model when the sandbox caused a failure, so that it doesn't hunt for a bug that isn't there."""

import os
import re
from pathlib import Path

from sprag.core.protocols import Output
from sprag.shell.line import ShellLine
from sprag.util.paths import inside, state_folder
from sprag.workspace.boundary import OFFLINE, REFUSAL, Policy, Tier, likely_path

_SOCKETS = r"socket|listen|connect|bind|urlopen|/dev/tcp|/dev/udp"
_MISSING = re.compile(
    r"(?<![\w.])((?:\.\.)?/[^\s:'\"]+)['\"]?: (?:\[Errno 2\] )?(?:No such file|Directory nonexistent)"
    r"|No such file or directory: '(/[^']+)'"
)
_NOT_CONNECTED = r"Connection refused|ECONNREFUSED|Failed to connect|Couldn't connect|Could not connect"
_NO_CREDENTIALS = (
    r"could not read Username|Authentication failed|Permission denied \(publickey|\bE401\b|401 Unauthorized|ENEEDAUTH"
    r"|gh auth login|connect to the Docker daemon|Unable to locate credentials"
)
_A_PATH = re.compile(r"""(?<![\w.])(?:\.\.|~)?/[^\s:'"`,;()]+""")
_A_COMPLAINT = re.compile(
    r"(?im)^.*(?:no such|not found|not exist|ENOENT|denied|can.?no?t|could not|failed to|unable to).*$"
)
_SWEEPING = {"rg", "ag", "find", "tar", "zip", "rsync", "xargs"}

DENIED = (
    "The sandbox may have caused this. Commands can write only in {places}. "
    "The user's other files and secrets are hidden, and their toolchains are read-only; outside=true asks for those. "
    "The harness's own files (such as AGENTS.md) can't be changed, nor the folders that hold them moved."
)
NOT_HERE = "{path} is outside the sandbox. Commands start in the workspace, so use a relative path, such as {name}"
NO_NETWORK = "The sandbox has no network. If the command needs it, call again with network=true."
NO_PROXY = (
    "The sandbox has no network except through $HTTPS_PROXY, which this program didn't use. "
    "If it can't, call again with network=true."
)
NO_LOOPBACK = (
    "Under Landlock even a loopback server counts as network. Installing bubblewrap cures that: tell the user."
)
NO_CREDENTIALS = "The sandbox has none of the user's credentials or daemons. If this needs them, use outside=true."
USERS_SERVICE = (
    "The user has a service on port {port}, but the sandbox has a loopback of its own. Start yours on that, "
    'or ask the user to add "localhost:{port}" to [sandbox] hosts.'
)
_NOT_STARTED = re.compile(r"^bash: line \d+: (.{1,250}): Permission denied$", re.MULTILINE)


def explain_denials(output: Output, policy: Policy, root: Path, home: Path, tier: Tier) -> list[str]:
    text = _ends(output)
    refusal = _NOT_STARTED.search(text) if output.exit_code == 126 else None
    # A script that isn't executable is refused outside the sandbox too.
    if refusal and os.path.isfile(root / refusal[1]) and not os.access(root / refusal[1], os.X_OK):
        text = text.replace(refusal[0], "")
    denied = re.search(REFUSAL, text)
    no_sockets = not tier.has_loopback and (
        re.search(_NOT_CONNECTED, text) or (denied and re.search(_SOCKETS, text, re.I))
    )
    if not policy.network and (no_sockets or re.search(OFFLINE, text)):
        return [NO_PROXY if tier.has_namespaces else NO_NETWORK if tier.has_loopback else f"{NO_NETWORK} {NO_LOOPBACK}"]
    if re.search(_NO_CREDENTIALS, text):
        return [NO_CREDENTIALS]
    if not policy.network and re.search(_NOT_CONNECTED, text) and (port := _users_own_port(text)):
        return [USERS_SERVICE.format(port=port)]
    missing = [Path(os.path.normpath(root / (first or second))) for first, second in _MISSING.findall(text)]
    missing = [Path.home() / path.relative_to(home) if inside(path, [home]) else path for path in missing]
    visible = [*policy.writable, *policy.readable, *(view for view in policy.views if view != home)]
    unseen = [path for path in missing if not inside(path, visible)]
    if denied or any(os.path.lexists(path) for path in unseen):
        return [DENIED.format(places=f"{root} and $TMPDIR" if root in policy.writable else "$TMPDIR")]
    unseen = [
        path for path in unseen if not inside(path, [home, Path.home(), *([Path("/tmp")] if policy.views else [])])
    ]
    return [NOT_HERE.format(path=unseen[0], name=likely_path(unseen[0], root))] if unseen else []


def repositories_missed(output: Output, line: ShellLine, policy: Policy) -> list[Path]:
    """The user's other repositories that a command names, or complains of, and can't see."""
    names = [word.rpartition("=")[2] for command in line.commands for word in command.words]
    names += _A_PATH.findall("\n".join(_A_COMPLAINT.findall(_ends(output))))
    outward = [name for name in dict.fromkeys(names) if name.startswith(("/", "~/", "..")) and "\0" not in name]
    paths = [Path(os.path.realpath(policy.folder / os.path.expanduser(name))) for name in outward[:200]]
    unseen = [path for path in paths if not inside(path, [*policy.writable, *policy.readable])]
    return list(dict.fromkeys(filter(None, (repository_around(path, policy.folder) for path in unseen))))


def repository_around(path: Path, workspace: Path) -> Path | None:
    """The repository that holds a path, if it is another project: none that holds this one, nor a hidden folder."""
    if not os.path.exists(path):
        return None
    top = next((folder for folder in (path, *path.parents) if os.path.exists(folder / ".git")), None)
    if top is None or inside(workspace, [top]) or inside(Path.home(), [top]) or inside(state_folder(), [top]):
        return None
    shared = len(Path(os.path.commonpath([top, workspace])).parts)
    return None if any(part.startswith(".") for part in top.parts[shared:]) else top


def loads_files(line: ShellLine) -> bool:
    """Whether reading a hidden `.env` was a program loading its settings, and not someone looking at the file."""
    for command in line.commands:
        text = " ".join(command.words)
        if command.program in ("source", ".") or re.search("dotenv|env-file", text):
            return True
        recurses = command.program in ("grep", "cp", "diff") and re.search(r" -\w*[rRa]| --recursive", text)
        if recurses or command.program in _SWEEPING or re.search(r"\.env\b|(^| )\.\w*\*", text):
            return False
    return True


def _users_own_port(text: str) -> str | None:
    """A loopback port in the text at which something listens outside the sandbox."""
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    ports = re.findall(r"(?:localhost|127\.0\.0\.1)\D{1,20}(\d{2,5})", text)
    return next((port for port in ports if re.search(rf":{int(port):04X} \S+ 0A ", tables)), None)


def _ends(output: Output) -> str:
    return output.text[:5000] + output.text[5000:][-5000:]
