"""Telling the model how to mend a command that failed for a slip which the workspace's files can explain."""

import os
import re
import shlex
from pathlib import Path

from sprag.core.paths import inside
from sprag.core.protocols import Output
from sprag.core.writes import written_files

NOT_A_PROGRAM = "{name} is here, but can't be started like that. Call run_bash with: {interpreter} {name}"
NO_FOLDER = "The folder {folder} doesn't exist. To create it, start the command with: mkdir -p {folder} &&"

_NOT_STARTED = re.compile(r"^bash: line \d+: (.{1,250}): (?:Permission denied|command not found)$", re.MULTILINE)
_NOT_CREATED = re.compile(
    r"^(?:bash: line \d+: (.{1,250})|\w+: cannot (?:touch|create regular file|move '.{1,250}' to) '(.{1,250})')"
    r": No such file or directory$",
    re.MULTILINE,
)
_INTERPRETERS = {".py": "python3", ".sh": "bash", ".js": "node", ".rb": "ruby", ".pl": "perl"}


def explain_slips(output: Output, command: str, folder: Path) -> list[str]:
    """Only for paths below the folder that the command started in, and only if it has stayed there."""
    if not output.exit_code or re.search(r"\b(cd|pushd) ", command):
        return []
    text = output.text[-5000:]
    for name in _NOT_STARTED.findall(text) if output.exit_code in (126, 127) else ():
        path = Path(os.path.normpath(folder / name))
        if inside(path, [folder]) and path.suffix in _INTERPRETERS and os.path.isfile(path):
            return [NOT_A_PROGRAM.format(name=shlex.quote(name), interpreter=_INTERPRETERS[path.suffix])]
    written = [path for path, _, _ in written_files(command)] if _NOT_CREATED.search(text) else []
    for name in map("".join, _NOT_CREATED.findall(text)):
        above = Path(os.path.normpath(folder / name)).parent
        if os.path.join(".", name) in written and inside(above, [folder]) and not os.path.lexists(above):
            return [NO_FOLDER.format(folder=shlex.quote(os.path.dirname(name)))]
    return []
