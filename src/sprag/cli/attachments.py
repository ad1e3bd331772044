"""What goes along with a message that is typed: the files that it names with @, and what is piped in."""

import glob
import os
import re
import select
import sys
from contextlib import suppress
from pathlib import Path

from sprag.cli.terminal import say
from sprag.core.messages import Part
from sprag.core.protocols import Journal
from sprag.media import LARGEST_FILE, attached_file, attachment
from sprag.util.paths import inside
from sprag.workspace.setup_files import mentions

_PATIENCE = 3


def mentioned(journal: Journal, text: str, workspace: Path, *, anywhere: bool) -> list[Part]:
    """The files that a text names with @. A task may be someone else's words, so by default only the workspace's."""
    paths = mentions(text, workspace)
    files = {name: path for name, path in paths.items() if path}
    for name in (name for name in paths if name not in files and re.search(r"\.[a-z]\w*$", name)):
        say(f"! There is no file {name} to attach.", err=True, fg="yellow")
    own = {name: path for name, path in files.items() if anywhere or inside(path.resolve(), [workspace])}
    for name in files.keys() - own.keys():
        say(f"! {name} is outside the workspace, so it is not attached. --attach would do that.", err=True, fg="yellow")
    return [attached_file(journal, path, name) for name, path in own.items()]


def piped(journal: Journal) -> list[Part]:
    """Standard input, if something is sent there. A program that merely leaves it open isn't waited for."""
    if sys.stdin is None or sys.stdin.isatty():
        return []
    if not select.select([sys.stdin], [], [], 0.1)[0]:
        if _has_a_writer():
            say("Waiting for standard input.", err=True, dim=True)
        elif sys.platform == "linux" or not select.select([sys.stdin], [], [], _PATIENCE)[0]:
            say("Nothing has come on standard input, so the task goes without it.", err=True, dim=True)
            return []
    data = sys.stdin.buffer.read(LARGEST_FILE + 1)
    if sys.stderr.isatty():
        with suppress(OSError), open("/dev/tty") as terminal:  # for the run's questions
            os.dup2(terminal.fileno(), 0)
    return [attachment(journal, "standard input", data)] if data.strip() else []


def _has_a_writer() -> bool:
    """Whether standard input is some program's standard output, as in a pipeline."""
    status = os.fstat(0)
    for output in glob.iglob("/proc/[0-9]*/fd/1"):
        with suppress(OSError):
            if os.readlink(output) == f"pipe:[{status.st_ino}]":
                return True
    return False
