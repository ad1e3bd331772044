"""Lending a project's `.venv`, `node_modules` and generated code to a copy of it, so that they run the copy's code.

The copy gets folders of its own, filled with links. Only what names the original, such as an editable install or a
script's first line, is rewritten. So a package can be added in the copy, and the original stays as it is.
"""

import os
import re
import shutil
from pathlib import Path

from sprag.util.git import Repository
from sprag.util.paths import INSTALLED, is_dependency
from sprag.workspace.boundary import holds_secrets

# The folders that are made anew. Anything else is one link.
_OPENED = re.compile(r"bin|lib(64)?(/[^/]+(/site-packages)?)?|\.bin|@[^/]+")
_MAY_NAME_THE_PROJECT = re.compile(r"pyvenv\.cfg|(bin|\.bin)/[^/]+|.*/(.*\.(pth|egg-link)|_+editable[^/]*\.py)")
# A bundler's or a compiler's cache belongs to the code that it was made from.
_CACHES = {".cache", ".vite", ".vite-temp", ".tmp", ".vitest"}
_COMPILED = {".so", ".dylib", ".node", ".mo"}
_CODE = {".py", ".pyi", ".js", ".mjs", ".ts", ".tsx", ".go", ".rs", ".c", ".h", ".java"}
_HANDS_OFF = re.compile(rb"(?i)(do not|don't|should not be) (edit|change|modif)")
_LARGEST_SCRIPT = 100_000


class Lendable:
    """What a project has that git leaves out of a copy, and that the copy needs."""

    def __init__(self, project: Path) -> None:
        self._project = project
        self._ignored = Repository.at(project).ignored()

    def installed(self) -> list[str]:
        names = {*INSTALLED, *(name for name in self._ignored if os.path.basename(name) in INSTALLED)}
        folders = [self._project / name for name in sorted(names)]
        real = [folder for folder in folders if folder.is_dir() and folder.resolve() == folder]
        packages = [it for it in real if it.name == "node_modules" or (it / "pyvenv.cfg").exists()]
        return [os.path.relpath(it, self._project) for it in packages]

    def generated(self) -> list[str]:
        """The files that a build has put among the source, which may not even import without its `_version.py`."""
        return [name for name in self._ignored if not is_dependency(name) and _is_built(self._project / name)]


def lend_dependencies(original: Path, copy: Path) -> list[Path]:
    """Give the copy the installed packages and generated files that it lacks. Return the folders that it must read."""
    lendable = Lendable(original)
    lacking = [it for it in lendable.generated() if _has_a_place(copy / it) and not os.path.lexists(copy / it)]
    # The copy may have older ignore rules, and a file that they don't cover could end up in a commit.
    if lacking and (repository := Repository.at(copy)).folders:
        for name in repository.names("check-ignore", "-z", "--stdin", stdin="\0".join(lacking)):
            shutil.copy(original / name, copy / name)
    lent = []
    for name in lendable.installed():
        folder, twin = original / name, copy / name
        if _has_a_place(twin):
            if not os.path.lexists(twin):
                _mirror(folder, twin, "", (os.fsencode(original), os.fsencode(copy)))
            lent.append(folder)
    return lent


def _is_built(path: Path) -> bool:
    """Whether a file is compiled, or is code that warns against editing it. Other ignored files may be private."""
    if path.is_symlink() or not (path.is_file() and os.access(path, os.R_OK)) or holds_secrets(path):
        return False
    if path.suffix in _CODE:
        with path.open("rb") as file:
            return bool(_HANDS_OFF.search(file.read(1000)))
    return path.suffix in _COMPILED


def _has_a_place(path: Path) -> bool:
    return path.parent.is_dir() and path.parent.resolve() == path.parent


def _mirror(folder: Path, twin: Path, below: str, move: tuple[bytes, bytes]) -> None:
    twin.mkdir()
    for entry in os.scandir(folder):
        name, path, target = f"{below}{entry.name}", Path(entry.path), twin / entry.name
        if entry.is_symlink():
            # A package of the same workspace is a relative link, which now leads into the copy.
            target.symlink_to(os.fsdecode(_moved(os.fsencode(os.readlink(path)), move)))
        elif entry.is_dir() and _OPENED.fullmatch(name):
            _mirror(path, target, f"{name}/", move)
        elif entry.is_file() and _MAY_NAME_THE_PROJECT.fullmatch(name) and entry.stat().st_size < _LARGEST_SCRIPT:
            content = path.read_bytes()
            target.write_bytes(content if b"\0" in content else _moved(content, move))
            shutil.copymode(path, target)
        elif name not in _CACHES:
            target.symlink_to(path)


def _moved(content: bytes, move: tuple[bytes, bytes]) -> bytes:
    return re.sub(re.escape(move[0]) + rb"(?![\w.-])", lambda _: move[1], content)
