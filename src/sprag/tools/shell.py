"""The tool that runs commands."""

from typing import Annotated

from pydantic import Field

from sprag.core.errors import ToolError
from sprag.core.messages import ToolResult
from sprag.core.run import Run
from sprag.core.tool import tool


@tool
async def run_bash(
    run: Run, command: str, timeout: Annotated[float, Field(gt=0, le=3600)] = 120, network: bool = False
) -> ToolResult:
    """Run a bash command in the workspace and get its output and exit code. Use it to list, search, move and run files.
    Each call is a new shell with no input, and background processes end with it.

    Args:
        timeout: In seconds.
        network: True only if the command needs the internet.
    """
    workspace = run.files
    if network and not workspace.network:
        raise ToolError("The command did not run, because the sandbox has no network. Call again without `network`.")
    output = await workspace.run(command, timeout=timeout)
    lines = [output.text.removesuffix("\n") if output.text.strip() else "(The command printed nothing.)"]
    if output.exit_code is not None:
        lines.append(f"[exit code {output.exit_code}]")
    return ToolResult("\n".join([*lines, *output.notes]), is_error=output.exit_code != 0)
