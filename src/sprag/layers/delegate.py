"""Gives the model `delegate`, which hands part of the work to a copy of the agent with a fresh context."""

from dataclasses import replace
from typing import Any

from sprag.core.layer import Layer, NextRun
from sprag.core.messages import Call
from sprag.core.run import Run, Setup
from sprag.core.runner import MAX_DEPTH, run_child
from sprag.core.tool import Tool

CHILD = (
    "You are doing one part of a larger job for another agent. It sees only your final answer, so make that complete."
)
READER = "You can look, but not change anything."


async def delegate(run: Run, call: Call, task: str, read_only: bool = False) -> str:
    """Give a large, self-contained part of the work to a subagent, and get its answer. It sees only `task`.

    Args:
        read_only: It can't change files, and several can work at once.
    """
    # The conversation is the parent's, so the child can't hand it off.
    layers = tuple(layer for layer in run.setup.layers if layer.name != "handoffs")
    tools = {name: tool for name, tool in run.setup.tools.items() if not name.startswith("transfer_to_")}
    setup = replace(run.setup, output=None, layers=layers, tools=tools).adding(CHILD, READER if read_only else "")
    return await run_child(run, call, setup, task, read_only=read_only)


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
        return await next(run, setup.adding(tools=[replace(_DELEGATE, listed=len(run.lineage) <= MAX_DEPTH)]))
