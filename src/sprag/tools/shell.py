"""The tool that runs commands."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field

from sprag.checks.people import ask_for_host
from sprag.core.effects import of_command
from sprag.core.messages import Call, Text, ToolResult
from sprag.core.protocols import Output
from sprag.core.run import Run
from sprag.core.tool import Tool
from sprag.errors import ToolError
from sprag.tools.effects import SHELL
from sprag.util.text import MASK
from sprag.workspace.boundary import GIT_BRINGS, MAY_ASK, NETWORK, OUTSIDE
from sprag.workspace.commands import Invocation, shell_of
from sprag.workspace.jobs import start_job

STARTED = "Started job {id}. Read, wait for or stop it with the job tool."


async def _run_bash(
    run: Run,
    call: Call,
    command: str,
    timeout: Annotated[float, Field(gt=0, le=3600)] = 120,
    background: bool = False,
    outside: bool = False,
    network: bool = False,
) -> ToolResult:
    """Run a bash command in the sandbox, and get its output and exit code.

    Each call is a new shell that starts in the workspace, with no input. What it starts ends with it.

    Args:
        timeout: In seconds.
        background: Start it as a job, which goes on between calls. For servers, watchers and long work.
        outside: Ask the user to run it with their credentials and daemons: git push, gh, docker. One plain command.
        network: Ask the user for the whole network. Only if the sandbox says so.
    """
    shell = shell_of(run)
    if network and not (shell.sandbox.network or NETWORK in call.permits or outside):
        raise ToolError("The command did not run, because the sandbox has no network. Call again without `network`.")
    if outside and OUTSIDE not in call.permits:
        raise ToolError("The command did not run, because nobody can approve `outside` in this run.")
    if background and "job" not in run.setup.tools:
        raise ToolError("The command did not run, because it can't be a job. Call again without `background`.")
    if MASK in command:
        raise ToolError(f"The command did not run: {MASK} stands for a value that you can't see or write.")
    invocation = Invocation(command, timeout, read_only=run.read_only, permits=call.permits)
    if background:
        return ToolResult(STARTED.format(id=(await start_job(run, invocation)).id))
    ask = partial(ask_for_host, run, call) if MAY_ASK in call.permits else None
    output = await shell.run(replace(invocation, permits=[*call.permits, GIT_BRINGS], ask=ask))
    return as_result(output, output.text, "(The command printed nothing.)")


def as_result(output: Output, printed: str, if_silent: str) -> ToolResult:
    printed = printed.removesuffix("\n") if printed.strip() else ""
    lines = ["" if printed else if_silent]
    if output.exit_code is not None:
        lines.append(f"[exit code {output.exit_code}]")
    return ToolResult(
        (Text(printed), Text("\n".join([*lines, *output.notes]))),
        is_error=output.exit_code != 0 or bool(output.needs_approval),
        exit_code=output.exit_code,
        needs_approval=output.needs_approval,
        wanted=output.wanted,
        has_reached_out=output.has_reached_out,
    )


run_bash = replace(Tool.from_function(_run_bash, name=SHELL), obeys_read_only=True, describe=of_command)
