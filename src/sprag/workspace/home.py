"""The home folder and the environment that commands get: the user's tools, less their secrets.

A command can write to a tool's folder, and the user's own stays as it was. With namespaces, the folder is at its usual
path, under an overlay. Without, it is a folder of links, and a link becomes a copy just before it is written through.
What commands add is kept for the workspace's later runs.
"""

import io
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from sprag.util.paths import inside, private_folder, remove_folder, state_folder
from sprag.util.programs import search_path
from sprag.util.text import short_hash
from sprag.workspace import Sandbox
from sprag.workspace.boundary import Boundary, HomeFolders, Tier
from sprag.workspace.sandbox.linux import Namespaces
from sprag.workspace.tool_folders import (
    ToolPath,
    settings_in,
    tool_paths,
    tool_variables,
    withheld_in,
    without_credentials,
)
from sprag.workspace.toolchains import system_folders

_FIXED = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    # Bytecode is litter, and goes stale unnoticed when a file is edited twice within a second.
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
}
# Downloads go here even if the user has no such folder yet.
_ALWAYS_KEPT = (".cache", ".npm", ".cargo", ".m2", ".gradle", "go/pkg")
# A program that was installed there would work in the sandbox, and be missing for the user.
_INSTALLED_FOR_THE_USER = (".local/bin", ".local/lib", "go/bin")
# A variable that every JVM reads would make each one print a line.
JAVA_OPTIONS = ("MAVEN_OPTS", "GRADLE_OPTS")
_LARGEST_INDEX = 1_000_000
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def for_no_terminal(variables: Mapping[str, str]) -> dict[str, str]:
    return {**variables, **_FIXED}


class Home:
    """`folder` is where it really is, and `path` where commands see it. `withheld` lists the secrets left out."""

    def __init__(
        self, scratch: Path, kept: Path, boundary: Boundary, tier: Tier, namespaces: Namespaces | None
    ) -> None:
        self.folder = private_folder(scratch / "home")
        self.withheld: list[Path] = []
        self._scratch, self._kept, self._namespaces = scratch, kept, namespaces
        self._links_become_copies = tier.tracks_writes or tier.name == "off"
        real = Path.home().resolve()
        is_in_place = namespaces is not None and len(real.parts) > 1 and not inside(real, system_folders())
        self.path = real if is_in_place else self.folder
        self._views = {self.path: self.folder} if is_in_place else {}
        self._writable = [] if is_in_place else [self.folder]
        self._linked: dict[Path, Path] = {}
        self._seen_at: dict[Path, Path] = {}
        self._variables = tool_variables(boundary.project)

        paths = tool_paths(boundary.project, boundary.root)
        for place in _ALWAYS_KEPT:
            if all(path.place != place and path.real != self.path / place for path in paths):
                self._add_private(place)
        for path in sorted(paths, key=lambda path: len(path.real.parts)):
            if path.real.is_dir():
                self._add_folder(path)
            else:
                self._add_file(path)
        if is_in_place:
            for place in _INSTALLED_FOR_THE_USER:
                private_folder(self.folder / place).chmod(0o500)
        else:
            self._link_programs([folder for folder in boundary.readable if inside(folder.parent, [real])], real)
        redirect = self._copy_on_the_way_to if self._linked else None
        own = [path.real for path in paths]
        boundary.show(HomeFolders(own, self._writable, list(self._linked), self._views, redirect), self.withheld)

    def environment(self, project: Path, sandbox: Sandbox) -> dict[str, str]:
        variables = {
            "PATH": os.pathsep.join(map(str, search_path(project))),
            "HOME": str(self.path),
            "RUSTUP_HOME": str(Path.home() / ".rustup"),
            "PYTHONUSERBASE": str(Path.home() / ".local"),
            "RUFF_CACHE_DIR": str(self.path / ".cache/ruff"),
            "GIT_TEMPLATE_DIR": "",
        }
        own = {name: os.environ[name] for name in sandbox.env if name in os.environ}
        # Java asks the system for the home folder.
        java = {name: f"{self._variables.get(name, '')} -Duser.home={self.path}".strip() for name in JAVA_OPTIONS}
        variables |= self._variables | java
        return (
            for_no_terminal(_in_a_copy(variables, sandbox.original, project) if sandbox.original else variables) | own
        )

    def _add_private(self, place: str) -> None:
        kept = private_folder(self._kept / "private" / short_hash(place))
        if self._views:
            self._views[self.path / place] = kept
        else:
            self._cleared(place).symlink_to(kept)
            self._writable.append(kept)

    def _add_file(self, path: ToolPath) -> None:
        text, place = settings_in(path.real), path.place or f".{path.variable.lower()}/{path.real.name}"
        shown = "" if "PRIVATE KEY" in text else without_credentials(text)
        self._cleared(place).write_bytes(os.fsencode(shown))
        self.withheld += [path.real] if shown != text else []
        self._variables |= {path.variable: str(self.path / place)} if path.variable else {}

    def _add_folder(self, path: ToolPath) -> None:
        above = next((folder for folder in self._seen_at if inside(path.real, [folder])), None)
        if above is None:
            withheld = dict(withheld_in(path.real))
            self.withheld += [it for it, text in withheld.items() if text is None or text != settings_in(it)]
            self._seen_at[above := path.real] = self._overlaid(path, withheld) or self._as_links(path, withheld)
        seen = self._seen_at[above] / path.real.relative_to(above)
        if path.place and self.path / path.place != seen:
            self._cleared(path.place).symlink_to(seen)
        if path.variable and path.holds_packages:
            self._variables[path.variable] = str(seen.parent if path.variable == "GOPATH" else seen)
        if seen != path.real and (path.real / "shims").is_dir():
            # A virtualenv remembers the path of its interpreter, so that must be the real one.
            for suffix in ("ROOT", "DATA_DIR"):
                self._variables.setdefault(f"{path.real.name.lstrip('.').upper()}_{suffix}", str(path.real))

    def _overlaid(self, path: ToolPath, withheld: Mapping[Path, str | None]) -> Path | None:
        if not (self._namespaces and self._views):
            return None
        # Each view costs every command a mount, and what is mounted in the home folder comes along with that.
        is_in_home = bool(path.place) and self.path / path.place == path.real
        target = self._cleared(path.place) if is_in_home else self._scratch / "views" / short_hash(path.real)
        kept = private_folder(self._kept / "overlays" / short_hash(path.real))
        _forget_outdated(private_folder(kept / "changes"), path.real)
        if not self._namespaces.overlay(
            path.real, kept / "changes", private_folder(kept / "work"), private_folder(target)
        ):
            target.rmdir()
            return None
        for secret, text in withheld.items():
            stand_in = private_folder(self._scratch / "stand-ins") / short_hash(secret)
            if text is None:
                stand_in.mkdir()
            else:
                stand_in.write_bytes(os.fsencode(text))
            with suppress(FileNotFoundError):  # A command has deleted it from its own view.
                self._namespaces.bind(stand_in, target / secret.relative_to(path.real))
        self._views |= {} if is_in_home else {path.real: target}
        return path.real

    def _as_links(self, path: ToolPath, withheld: Mapping[Path, str | None]) -> Path:
        links = private_folder(self._kept / "links" / short_hash(path.real) / path.real.name)
        self._writable.append(links)
        self._linked[path.real] = links
        # Where a link can't become a copy, no package could be added below it. There packages are downloaded afresh.
        only_files = path.holds_packages and not self._links_become_copies
        _refresh(links, path.real, only_files=only_files)
        # SQLite follows a link before it writes, and a tool's index is often such a file.
        for file in path.real.glob("*"):
            if file not in withheld and file.is_file() and file.stat().st_size < _LARGEST_INDEX:
                self._copy_on_the_way_to(str(file))
        for secret, text in withheld.items():
            with self._opened(path.real, secret.parent) as folder, suppress(IsADirectoryError, PermissionError):
                with suppress(FileNotFoundError):
                    os.unlink(secret.name, dir_fd=folder)
                if text is not None:
                    _create(folder, secret.name, io.BytesIO(os.fsencode(text)), 0o600)
        return links

    def _link_programs(self, folders: Sequence[Path], real_home: Path) -> None:
        """Let a program find its own files through HOME."""
        for folder in sorted(folders):
            link = self.folder / folder.relative_to(real_home)
            if link.resolve() == link and not os.path.lexists(link) and not inside(folder, [state_folder()]):
                private_folder(link.parent)
                link.symlink_to(folder)

    def _cleared(self, place: str | Path) -> Path:
        """A free path in the home folder. Part of that outlasts a run, and a command may have put a link there."""
        path = self.folder / place
        for seen, kept in self._views.items():
            if inside((self.path / place).parent, [seen]):
                path = kept / (self.path / place).relative_to(seen)
        private_folder(path.parent)
        if path.is_dir() and not path.is_symlink():
            remove_folder(path)
        path.unlink(missing_ok=True)
        return path

    def _copy_on_the_way_to(self, name: str) -> bool:
        """Replace the links to one of the user's files, so that a write through them reaches a copy."""
        path = Path(name)
        real = next((folder for folder in self._linked if inside(path.parent, [folder])), None)
        if real is None or inside(path, self.withheld):
            return False
        with suppress(OSError), self._opened(real, path if path.is_dir() else path.parent) as folder:
            if path.is_file() and os.readlink(path.name, dir_fd=folder) == name:
                os.unlink(path.name, dir_fd=folder)
                with path.open("rb") as content:
                    _create(folder, path.name, content, stat.S_IMODE(path.stat().st_mode))
        return True

    @contextmanager
    def _opened(self, real: Path, below: Path) -> Iterator[int]:
        """Open the folder of links that stands for a real one. No link is followed: a command may have made it."""
        with ExitStack() as held:
            held.callback(os.close, folder := os.open(self._linked[real], _FOLDER))
            for name in below.relative_to(real).parts:
                real, is_new = real / name, False
                with suppress(OSError):
                    os.unlink(name, dir_fd=folder)
                    is_new = True
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                held.callback(os.close, folder := os.open(name, _FOLDER, dir_fd=folder))
                if is_new:
                    for entry in os.listdir(real):
                        os.symlink(real / entry, entry, dir_fd=folder)
            yield folder


def _in_a_copy(variables: Mapping[str, str], original: Path, copy: Path) -> dict[str, str]:
    """Point an active virtualenv, and the like, at the copy's."""
    moved = {
        name: re.sub(rf"{re.escape(str(original))}(?![\w.-])", lambda _: str(copy), it)
        for name, it in variables.items()
    }
    # A lent package is a link into the original, and would look for the project's own packages there.
    return moved | {"NODE_PATH": str(copy / "node_modules"), "MISE_TRUSTED_CONFIG_PATHS": str(copy)}


def _refresh(links: Path, real: Path, *, only_files: bool, depth: int = 8) -> None:
    """Link what the user's folder has gained, down through the folders that commands have written in."""
    with suppress(OSError):
        for entry in os.scandir(real):
            link = links / entry.name
            if link.is_dir() and not link.is_symlink():
                if depth and not only_files:
                    _refresh(link, Path(entry.path), only_files=False, depth=depth - 1)
            elif entry.is_file() and _is_outdated(link, Path(entry.path)):
                link.unlink()
            if not os.path.lexists(link) and not (only_files and entry.is_dir()):
                link.symlink_to(entry.path)


def _forget_outdated(changes: Path, real: Path) -> None:
    """Drop what commands deleted in earlier runs, and their copies of files that the user has changed since."""
    with suppress(OSError):
        os.removexattr(changes, "user.overlay.opaque")
    with suppress(OSError):
        for name in set(os.listdir(changes)) & set(os.listdir(real)):
            mode = (copy := changes / name).lstat().st_mode
            if stat.S_ISDIR(mode):
                _forget_outdated(copy, real / name)
            elif stat.S_ISCHR(mode) or _is_outdated(copy, real / name):
                copy.unlink()


def _is_outdated(copy: Path, original: Path) -> bool:
    with suppress(OSError):
        return original.stat().st_mtime_ns > copy.lstat().st_ctime_ns
    return False


def _create(folder: int, name: str, content: IO[bytes], mode: int) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
        shutil.copyfileobj(content, file)
