"""The one extension mechanism: a layer wraps the run, a model call or a tool call."""

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

from pydantic import TypeAdapter

from sprag.core.messages import Call, Reply, Request, ToolResult
from sprag.core.protocols import Model
from sprag.core.run import Run
from sprag.core.schema import tidy_schema
from sprag.core.tool import Tool

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Setup:
    """What a run works with. Layers add to it on the way in; the loop then fixes the prompt."""

    model: Model
    instructions: tuple[str, ...]
    tools: Mapping[str, Tool]
    layers: tuple["Layer", ...]
    output: TypeAdapter[Any] | None = None
    name: str = ""

    @property
    def form(self) -> str:
        """The instruction that gives the answer's form, if there is an output type."""
        if self.output is None:
            return ""
        schema = json.dumps(tidy_schema(self.output.json_schema()))
        return f"When you have finished, reply with nothing but JSON that fits this schema: {schema}"

    def adding(self, *instructions: str, tools: Iterable[Tool] = ()) -> Self:
        return replace(
            self,
            instructions=tuple(dict.fromkeys([*self.instructions, *instructions])),
            tools={**self.tools, **{tool.name: tool for tool in tools}},
        )


NextRun = Callable[[Run, Setup], Awaitable[Any]]
NextModel = Callable[[Run, Request], Awaitable[Reply]]
NextTool = Callable[[Run, Call], Awaitable[ToolResult]]


class Layer:
    """Override any of the three methods. A layer holds settings only: what it must remember is an event."""

    # Whether it also applies to the agents that this one calls or hands off to, whatever their own layers are.
    inherited: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """What `--without` calls it: `ask_user` for `AskUser`."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        return await next(run, setup)

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        return await next(run, request)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        return await next(run, call)


def owner(run: Run, layer: Layer) -> Run:
    """The highest run that has this layer: the one that the others inherited it from."""
    return next((above for above in reversed(run.lineage) if layer in above.setup.layers), run)


def stack(
    wrappers: Sequence[Callable[[Run, In, Callable[[Run, In], Awaitable[Out]]], Awaitable[Out]]],
    innermost: Callable[[Run, In], Awaitable[Out]],
) -> Callable[[Run, In], Awaitable[Out]]:
    """Nest the wrappers around a function, the first one outermost."""
    if not wrappers:
        return innermost
    outermost, inner = wrappers[0], stack(wrappers[1:], innermost)
    if getattr(outermost, "__func__", None) in vars(Layer).values():
        return inner  # it would only pass the call on
    return lambda run, value: outermost(run, value, inner)
