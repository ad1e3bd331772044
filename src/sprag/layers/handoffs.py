"""Lets the model pass the conversation to another agent, which goes on in the same run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from sprag.core.events import CallFinished, Event, PrefixStarted
from sprag.core.layer import Layer, NextModel, NextRun, inheriting
from sprag.core.messages import Reply, Request, ToolSpec
from sprag.core.run import Run, Setup, View
from sprag.core.runner import drive
from sprag.core.tool import Tool
from sprag.errors import UsageError

PREFIX = "transfer_to_"
DESCRIPTION = "Pass the conversation to {name}, who takes over from you. {description}"
TRANSFERRED = "The conversation is now with {name}."


class HandoffTarget(Protocol):
    @property
    def setup(self) -> Setup: ...

    @property
    def description(self) -> str: ...

    @property
    def handoffs(self) -> Sequence["HandoffTarget"]: ...


class _Transfers(View):
    sees = (CallFinished, PrefixStarted)
    to: str | None = None

    def apply(self, event: Event) -> None:
        if isinstance(event, CallFinished) and event.name.startswith(PREFIX) and not event.result.is_error:
            self.to = event.name.removeprefix(PREFIX)
        elif isinstance(event, PrefixStarted) and event.cause == "attempt":
            self.to = event.agent


class _Switch(Exception):
    """Leaves one agent's layers, so that the next agent's can be entered."""


@dataclass(frozen=True, eq=False)
class Handoffs(Layer):
    """The first agent's budget, hooks and approvals go on applying to those that take over."""

    first: HandoffTarget

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        team = _team(self.first)
        while True:
            # The agent that made a round's calls also finishes the round.
            name = (run.history.agent if run.history.unanswered else run.view(_Transfers).to) or setup.name
            if name not in team:
                raise UsageError(f"The run was handed to {name}, who is no longer among this agent's handoffs.")
            agent = team[name]
            tools = [_transfer_tool(other) for other in agent.handoffs]
            try:
                if agent is self.first:
                    return await next(run, setup.adding(tools=tools))
                own = [layer for layer in agent.setup.layers if layer.name not in ("budget", self.name)]
                layers = (_SwitchPoint(), *inheriting(own, setup.layers))
                run.secrets.add(agent.setup.model.keys)
                return await drive(
                    run,
                    replace(agent.setup, layers=layers, output=agent.setup.output or setup.output).adding(tools=tools),
                )
            except _Switch:
                continue

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        return await _SwitchPoint().wrap_model(run, request, next)


class _SwitchPoint(Layer):
    @property
    def name(self) -> str:
        return "handoffs"

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if run.view(_Transfers).to not in (None, run.setup.name):
            raise _Switch
        return await next(run, request)


def _team(first: HandoffTarget) -> dict[str, HandoffTarget]:
    team: dict[str, HandoffTarget] = {}
    pending = [first]
    while pending:
        agent = pending.pop()
        if agent.setup.name not in team:
            pending += agent.handoffs
        if team.setdefault(agent.setup.name, agent) is not agent:
            raise UsageError(f"Two agents in these handoffs are named {agent.setup.name!r}. Give each its own name=.")
    return team


def _transfer_tool(agent: HandoffTarget) -> Tool:
    name = agent.setup.name
    if not name:
        raise UsageError("An agent needs a name= before a conversation can be handed to it.")
    description = DESCRIPTION.format(name=name, description=agent.description).strip()
    spec = ToolSpec(PREFIX + name, description, {"type": "object", "properties": {}})
    return Tool(spec, lambda: TRANSFERRED.format(name=name), lambda input: {}, resumable=True)
