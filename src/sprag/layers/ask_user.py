"""Gives the model `ask_user`, so that it asks for a missing value and doesn't invent one."""

from dataclasses import dataclass, replace
from typing import Any

from sprag.checks.people import ask
from sprag.core.layer import Layer, NextRun
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run, Setup
from sprag.core.tool import Tool

NO_ANSWER = "The user gave no answer. Go on without it if you safely can, or say what is missing."


async def ask_user(run: Run, call: Call, question: str) -> ToolResult:
    """Ask the user for something that the task needs and that no tool can find. Never invent such a value."""
    answer = await ask(run, call, "question", question)
    if not answer.text.strip():
        return ToolResult(NO_ANSWER, is_error=True)
    return ToolResult(f"The user says: {answer.text}", from_user=f"You asked: {question}\nMy answer: {answer.text}")


_ASK_USER = replace(Tool.from_function(ask_user), resumable=True, obeys_read_only=True)


@dataclass(frozen=True)
class AskUser(Layer):
    """An agent with neither a workspace nor a `person` gets the tool only with `always`."""

    always: bool = False

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        wanted = self.always or run.workspace or run.top.person
        return await next(run, setup.adding(tools=[_ASK_USER]) if wanted else setup)
