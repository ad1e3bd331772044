"""Gives the model `delegate`, which hands part of the work to a copy of the agent with a fresh context."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from sprag.checks.claude.names import to_claude
from sprag.checks.claude.settings import Permission, matches_command
from sprag.core.layer import Layer, NextRun, NextTool
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run, Setup
from sprag.core.runner import MAX_DEPTH, run_child
from sprag.core.tool import Tool
from sprag.errors import ToolError
from sprag.shell.line import parse
from sprag.workspace.setup_files import SetupFiles, look_up

CHILD = (
    "You are doing one part of a larger job for another agent. It sees only your final answer, so make that complete."
)
READER = "You can look, but not change anything."
NAMED = "These subagents have instructions of their own. To use one, give delegate its name as `agent`:\n{agents}"
NOT_YOURS = "The command did not run: your definition doesn't allow it. Your tools are: {tools}."
_ALWAYS_GIVEN = ("ask_user", "todo", "read_output", "load_skill", "job", "find_tools", "use_tool")


async def delegate(run: Run, call: Call, task: str, read_only: bool = False, agent: str = "") -> str:
    """Give a large, self-contained part of the work to a subagent, and get its answer. It sees only `task`.

    Args:
        read_only: It can't change files, and several can work at once.
    """
    # The conversation is the parent's, so the child can't hand it off.
    layers = tuple(layer for layer in run.setup.layers if layer.name != "handoffs")
    tools = {name: tool for name, tool in run.setup.tools.items() if not name.startswith("transfer_to_")}
    setup = replace(run.setup, output=None, layers=layers, tools=tools)
    if agent:
        named = await look_up(run, SetupFiles.agents)
        if agent not in named:
            raise ToolError(f"There is no subagent named {agent}. There are: {', '.join(named) or 'none'}.")
        document = named[agent].document
        only = _OnlyTheirTools(document.items("tools") or ["*"], document.items("disallowedtools"))
        read_only = read_only or not any(map(only.allows, ("Bash", "Edit", "Write")))
        setup = replace(setup, layers=(*layers, only)).adding(document.body)
    return await run_child(run, call, setup.adding(CHILD, READER if read_only else ""), task, read_only=read_only)


@dataclass(frozen=True)
class _OnlyTheirTools(Layer):
    """Leaves a subagent the tools that its file lists, by Claude Code's names."""

    listed: Sequence[str]
    unlisted: Sequence[str]

    def allows(self, name: str) -> bool:
        def fits(patterns: Sequence[str]) -> bool:
            globs = [
                pattern.partition("(")[0].replace("Task", "Agent").replace("Multi", "").lower() for pattern in patterns
            ]
            return any(fnmatchcase(name.lower(), glob) or name.lower().startswith(f"{glob}__") for glob in globs)

        return fits(self.listed) and not fits([pattern for pattern in self.unlisted if "(" not in pattern])

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        line = run.effect_of(call).command
        allowed, barred = (
            [it.pattern for it in map(_as_rule, texts) if it.tool == "Bash"] for texts in (self.listed, self.unlisted)
        )
        each = [shlex.join(command.words) for command in parse(line).commands] if all(allowed) and allowed else []
        is_listed = all(any(matches_command(pattern, command) for pattern in allowed) for command in each)
        if line and (not is_listed or any(matches_command(pattern, line) for pattern in barred if pattern)):
            return ToolResult(NOT_YOURS.format(tools=", ".join(self.listed)), is_error=True)
        return await next(run, call)

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        # Sprag searches with the shell, which a subagent that only reads can't misuse.
        searching = ["run_bash"] if run.read_only and (self.allows("Grep") or self.allows("Glob")) else []
        kept = [
            name
            for name in setup.tools
            if name in (*_ALWAYS_GIVEN, *searching) or self.allows(to_claude(name, {}, None)[0])
        ]
        return await next(run, replace(setup, tools={name: setup.tools[name] for name in kept}))


def _as_rule(text: str) -> Permission:
    return Permission(text, asks=False)


_DELEGATE = replace(
    Tool.from_function(delegate),
    read_only=lambda input: input.get("read_only") is True,
    resumable=True,
    obeys_read_only=True,
)


class Delegate(Layer):
    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.workspace is None:
            return await next(run, setup)
        tool = replace(_DELEGATE, listed=len(run.lineage) <= MAX_DEPTH)
        named = await look_up(run, SetupFiles.agents)
        if not (named and tool.listed):
            schema = tool.spec.input_schema
            properties = {name: it for name, it in schema["properties"].items() if name != "agent"}
            tool = replace(tool, spec=replace(tool.spec, input_schema=schema | {"properties": properties}))
            return await next(run, setup.adding(tools=[tool]))
        listing = NAMED.format(agents="\n".join(f"- {name}: {agent.description}" for name, agent in named.items()))
        return await next(run, setup.adding(listing, tools=[tool]))
