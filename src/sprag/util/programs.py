"""Finding programs to run outside the sandbox, and starting Sprag's helpers, which need only the standard library."""

import os
import shutil
import sys
from pathlib import Path

# The interpreter behind Sprag's virtualenv, which the sandbox can see without seeing the virtualenv.
PYTHON = Path(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))


def script(path: Path) -> list[str]:
    """The command for a helper. Its source is read now, before the agent could edit it."""
    return [str(PYTHON), "-I", "-S", "-c", path.read_text(encoding="utf-8")]


SUPERVISOR = script(Path(__file__).with_name("supervisor.py"))


def search_path(project: Path) -> list[Path]:
    """The user's PATH, without Sprag's own virtualenv unless they activated it or it is the project's."""
    own, active = Path(sys.prefix).resolve(), os.environ.get("VIRTUAL_ENV")
    users = sys.prefix == sys.base_prefix or own.is_relative_to(project) or (active and Path(active).resolve() == own)
    folders = [Path(entry) for entry in os.environ.get("PATH", os.defpath).split(os.pathsep) if os.path.isabs(entry)]
    if active:
        folders.insert(0, Path(active) / "bin")
    return [folder for folder in dict.fromkeys(folders) if users or folder.resolve() != own / "bin"]


def trusted_program(name: str, workspace: Path) -> str | None:
    """Find a program to run outside the sandbox: never in the workspace, where the agent could plant one."""
    folders = [folder for folder in search_path(workspace) if not folder.resolve().is_relative_to(workspace)]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))
