"""Starting Sprag's helper programs, which need only the standard library."""

import os
import sys
from pathlib import Path

# The interpreter behind Sprag's virtualenv, which the sandbox can see without seeing the virtualenv.
PYTHON = Path(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))


def script(path: Path) -> list[str]:
    """The command for a helper. Its source is read now, before the agent could edit it."""
    return [str(PYTHON), "-I", "-S", "-c", path.read_text(encoding="utf-8")]


SUPERVISOR = script(Path(__file__).with_name("supervisor.py"))
