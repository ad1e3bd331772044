"""One boundary for the shell and the file tools: what may be written, read or seen, and what a refusal is told."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sprag.core.protocols import Output
from sprag.errors import ToolError, UsageError
from sprag.util.git import Repository, steering_files_of_nested
from sprag.util.paths import CACHES, DEPENDENCIES, HARNESS_FILES, child, from_root, inside, matcher, state_folder
from sprag.workspace import toolchains

TierName = Literal["auto", "bubblewrap", "landlock", "sandbox-exec", "off"]

SECRET_GLOBS: tuple[str, ...] = (".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".git-credentials")
SECRET_GLOBS += tuple(
    f"!{glob}" for word in ("example", "sample", "template", "dist") for glob in (f".env*.{word}", f"{word}.env")
)
_secret_names = matcher(SECRET_GLOBS)
_NPM_TOKEN = re.compile(rb"_(auth\w*|password) *= *[^\s$]")
_NOT_SURVEYED = {".git", ".claude", ".sprag", "target", *CACHES, *(DEPENDENCIES - {"venv"})}
_MOST_FOLDERS_SURVEYED = 50_000
_PART_OF_HARNESS = "it is part of the harness that you work in"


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
_NOT_STARTED = re.compile(r"^bash: line \d+: (.{1,250}): Permission denied$", re.MULTILINE)


@dataclass(frozen=True)
class Sandbox:
    """How far the sandbox is widened: further folders to `read` or `write`, and variables to pass on in `env`."""

    network: bool = False
    read: Sequence[str | Path] = ()
    write: Sequence[str | Path] = ()
    env: Sequence[str] = ()
    tier: TierName = "auto"


@dataclass(frozen=True)
class Policy:
    """The boundary for one command, as the tiers take it. `hidden` and `protected` override the folders."""

    writable: Sequence[Path]
    readable: Sequence[Path]
    hidden: Sequence[Path]
    protected: Sequence[Path]
    temporary: Path
    folder: Path
    network: bool


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    descriptors: Sequence[int] = ()


class Tier:
    """A way to confine a command. This base confines nothing, and is what `--without sandbox` gives."""

    name = "off"
    has_loopback = True

    @contextmanager
    def wrap(self, argv: Sequence[str], policy: Policy) -> Iterator[Launch]:
        yield Launch(argv)

    def cannot_protect(self, policy: Policy) -> list[Path]:
        """The protected paths that must be checked after the command, and put back."""
        return list(policy.protected)


def is_secret(name: str) -> bool:
    name = name.lower()
    return ("env" in name or name.startswith(".")) and _secret_names.match_file(name)


def likely_path(path: Path, root: Path) -> str:
    """What an outside path may have meant: its longest ending that starts in the workspace, or else its name."""
    parts = path.parts[1:]
    starts = (index for index, part in enumerate(parts) if os.path.lexists(root / part))
    return "./" + "/".join(parts[next(starts, -1) :])


def check_workspace(root: Path) -> None:
    if not root.is_dir():
        raise UsageError(f"The workspace {root} is not a folder.")
    if Path.home().resolve().is_relative_to(root):
        raise UsageError(f"The workspace {root} would open your whole home folder. Work in a project's folder.")
    if state_folder().is_relative_to(root):
        raise UsageError(f"The workspace {root} holds Sprag's own state. Set SPRAG_HOME to a folder outside it.")


class Boundary:
    def __init__(self, root: Path, project: Path, sandbox: Sandbox, private: Sequence[Path], outputs: Path) -> None:
        self.root = root
        self.repository = Repository.at(project if root.is_relative_to(project) else root)
        self.writable = [root, *private, *self.repository.folders, *_folders(sandbox.write, project)]
        self.readable = [
            *toolchains.system_folders(),
            *toolchains.toolchain_folders(project, root),
            *([project] if child(project, ".git") or child(project, "sprag.toml") else []),
            *_folders(sandbox.read, project),
            outputs,
        ]
        self.private = list(private)
        self._system_secrets = toolchains.system_secrets()
        self._own = [root, *private, outputs]
        self._near = from_root(project, root)
        self._secrets: set[Path] = set()
        self._harness = [root / name for name in HARNESS_FILES] + self.repository.steering_files()
        self._reasons: dict[Path, str] = {}
        self._survey(project if project in self.readable and root.is_relative_to(project) else root)
        # Hiding a tracked file would only break git, which can show it anyway. Its values are still masked.
        self._tracked = self.repository.tracks(sorted(self._secrets))

    def _survey(self, top: Path) -> None:
        """Find the secret files and the harness's files that lie deeper in the tree."""
        names = {name.lower() for name in HARNESS_FILES}
        for count, (folder, folders, files) in enumerate(os.walk(top)):
            if count > _MOST_FOLDERS_SURVEYED:
                raise UsageError(f"{top} has over {_MOST_FOLDERS_SURVEYED:,} folders. Work in a smaller one.")
            self._secrets.update(Path(folder, name) for name in files if is_secret(name))
            npmrc = Path(folder, ".npmrc")
            is_readable = ".npmrc" in files and os.access(npmrc, os.R_OK) and npmrc.is_file()
            if is_readable and _NPM_TOKEN.search(npmrc.read_bytes()):
                self._secrets.add(npmrc)
            self._harness += [Path(folder, name) for name in (*files, *folders) if name.lower() in names]
            if folder != str(self.repository.root) and ".git" in (*files, *folders):
                self._harness += steering_files_of_nested(Path(folder, ".git"))
            folders[:] = [name for name in folders if name not in _NOT_SURVEYED and "pyvenv.cfg" not in files]

    def note_changes(self, names: Sequence[str]) -> None:
        """Take in files that have changed since the survey."""
        self._secrets.update(self.root / name for name in names if is_secret(os.path.basename(name)))

    def protect(self, path: Path, reason: str) -> None:
        self._reasons[Path(os.path.normpath(path))] = reason

    def secret_files(self) -> list[Path]:
        nearby = {
            folder / name for folder in self._near if folder.is_dir() for name in os.listdir(folder) if is_secret(name)
        }
        return sorted({path.resolve() for path in self._secrets | nearby if path.is_file()})

    def hidden(self) -> list[Path]:
        hidden = [*self._system_secrets, *(path for path in self.secret_files() if path not in self._tracked)]
        return [path for path in (*hidden, state_folder()) if inside(path, [*self.writable, *self.readable])]

    def protected(self) -> list[Path]:
        """The paths, existing or not, that commands must leave as they are; and what any link among them leads to."""
        paths = [*self._harness, *self._reasons, *self.secret_files()]
        if not self.repository.folders:
            paths += steering_files_of_nested(self.root / ".git")
        paths += [Path(os.path.realpath(path)) for path in paths]
        return [path for path in dict.fromkeys(paths) if inside(path, self.writable) and path not in self.writable]

    def locate(self, path: str, *, write: bool) -> Path:
        try:
            real = Path(os.path.realpath(self.root / os.path.expanduser(path)))
        except ValueError:
            raise ToolError(f"{path!r} is not a valid path.") from None
        allowed = self.writable if write else [*self.writable, *(folder.resolve() for folder in self.readable)]
        if not inside(real, allowed) or (real.is_relative_to(state_folder()) and not inside(real, self._own)):
            raise ToolError(
                f"{path} is outside the workspace, which is {self.root}. "
                f"Use a path relative to the workspace, such as {likely_path(real, self.root)}"
            )
        secret = real.is_file() and (is_secret(real.name) or real in self.secret_files())
        if secret or inside(real, self._system_secrets):
            raise ToolError(f"{path} holds secrets, so the sandbox hides it. Ask the user if it must change.")
        return real

    def why_protected(self, path: Path) -> str | None:
        """Why a path is read-only, if it is. Paths are compared without letter case, as on macOS."""
        folded = Path(str(path).lower())
        for protected in self.protected():
            if folded.is_relative_to(str(protected).lower()):
                return self._reasons.get(protected, _PART_OF_HARNESS)
        names = {".git", *(name.lower() for name in HARNESS_FILES)}
        parts = path.relative_to(self.root).parts if path.is_relative_to(self.root) else ()
        in_git = inside(path, self.repository.folders)
        return _PART_OF_HARNESS if in_git or any(part.lower() in names for part in parts) else None


def _folders(names: Sequence[str | Path], project: Path) -> list[Path]:
    folders = [(project / Path(name).expanduser()).resolve() for name in names]
    if missing := [folder for folder in folders if not folder.exists()]:
        raise UsageError(f"The sandbox is set to allow {missing[0]}, which doesn't exist.")
    return folders


def explain_denials(output: Output, policy: Policy, root: Path, home: Path, *, has_loopback: bool) -> list[str]:
    """Say when the sandbox caused a failure, so that the model doesn't hunt for a bug that isn't there."""
    text = output.text[:5000] + output.text[5000:][-5000:]
    # A shell line can succeed as a whole although one of its commands was refused.
    if output.exit_code == 0 and not re.search(rf"^\w+: .*({_DENIED}|{_OFFLINE})", text, re.M):
        return []
    refusal = _NOT_STARTED.search(text) if output.exit_code == 126 else None
    # A script that isn't executable is refused outside the sandbox too.
    if refusal and os.path.isfile(root / refusal[1]) and not os.access(root / refusal[1], os.X_OK):
        text = text.replace(refusal[0], "")
    denied = re.search(_DENIED, text)
    no_sockets = not has_loopback and denied and re.search(_SOCKETS, text, re.IGNORECASE)
    if not policy.network and (no_sockets or re.search(_OFFLINE, text)):
        return [NO_NETWORK if has_loopback else f"{NO_NETWORK} {NO_LOOPBACK}"]
    missing = [Path(os.path.normpath(root / (first or second))) for first, second in _MISSING.findall(text)]
    unseen = [
        path for path in missing if inside(path, [home]) or not inside(path, [*policy.writable, *policy.readable])
    ]
    if denied or any(inside(path, [home]) or os.path.lexists(path) for path in unseen):
        return [DENIED.format(places=f"{root} and $TMPDIR" if root in policy.writable else "$TMPDIR")]
    return [OUTSIDE.format(path=unseen[0], name=likely_path(unseen[0], root))] if unseen else []
