"""The tool that runs commands."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from sprag.core.effects import of_command
from sprag.core.messages import Call, Text, ToolResult
from sprag.core.run import Run
from sprag.core.tool import Tool
from sprag.errors import ToolError
from sprag.tools.effects import SHELL
from sprag.util.text import MASK
from sprag.workspace.boundary import GIT_BRINGS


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
    permits = [*call.permits, GIT_BRINGS]
    output = await workspace.run(command, timeout=timeout, network=network, read_only=run.read_only, permits=permits)
    printed = output.text.removesuffix("\n") if output.text.strip() else ""
    lines = ["" if printed else "(The command printed nothing.)"]
    if output.exit_code is not None:
        lines.append(f"[exit code {output.exit_code}]")
    content = (Text(printed), Text("\n".join([*lines, *output.notes])))
    failed = output.exit_code != 0 or bool(output.needs_approval)
    return ToolResult(content, is_error=failed, exit_code=output.exit_code, needs_approval=output.needs_approval)


run_bash = replace(Tool.from_function(_run_bash, name=SHELL), obeys_read_only=True, describe=of_command)
