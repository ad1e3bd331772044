"""The tool that runs commands."""

import os
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from sprag.core.edits import nearest
from sprag.core.effects import as_text
from sprag.core.errors import ToolError
from sprag.core.masking import MASK
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run
from sprag.core.tool import Tool
from sprag.core.writes import written_files

NOT_EDITED = "The command left {path} exactly as it was.{nearest}"
_MOST_EDITS = 5
_LARGEST_EDITED = 1_000_000


async def _run_bash(
    run: Run, call: Call, command: str, timeout: Annotated[float, Field(gt=0, le=3600)] = 120, network: bool = False
) -> ToolResult:
    """Run a bash command, such as ls, grep, cp, mv, rm or python3, and get its output and exit code.
    Each call is a new shell with no input, and background processes end with it.

    Args:
        timeout: In seconds.
        network: True only if the command needs the internet.
    """
    workspace = run.files
    if network and not (workspace.network or call.approved):
        raise ToolError("The command did not run, because the sandbox has no network. Call again without `network`.")
    if MASK in command:
        raise ToolError(f"The command did not run: {MASK} stands for a value that you can't see or write.")
    edited = _to_be_edited(run, command)
    output = await workspace.run(command, timeout=timeout, network=network, read_only=run.read_only)
    lines = [output.text.removesuffix("\n") if output.text.strip() else "(The command printed nothing.)"]
    if output.exit_code is not None:
        lines.append(f"[exit code {output.exit_code}]")
    lines += output.notes
    for (path, old), text in edited.items() if output.exit_code == 0 else ():
        if _small_text(run, path) == text:
            lines.append(NOT_EDITED.format(path=path, nearest=nearest(text, old)))
    return ToolResult("\n".join(lines), is_error=output.exit_code != 0)


def _to_be_edited(run: Run, command: str) -> dict[tuple[str, str], str]:
    """The present text for each path and pattern of a `sed -i`, which exits with 0 even if it matches nothing."""
    edits = (
        [(os.path.normpath(path), old) for path, old, _ in written_files(command) if old] if "sed" in command else []
    )
    return {(path, old): text for path, old in edits[:_MOST_EDITS] if (text := _small_text(run, path))}


def _small_text(run: Run, path: str) -> str | None:
    try:
        real = run.files.locate(path)
        return as_text(real.read_bytes()) if real.is_file() and real.stat().st_size <= _LARGEST_EDITED else None
    except (ToolError, OSError):
        return None


run_bash = replace(Tool.from_function(_run_bash, name="run_bash"), obeys_read_only=True)
