"""The one extension mechanism: a layer wraps the run, a model call or a tool call."""

import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, ClassVar, Self

from sprag.core.messages import Call, Reply, Request, ToolResult
from sprag.core.run import Run, Setup

NextRun = Callable[[Run, Setup], Awaitable[Any]]
NextModel = Callable[[Run, Request], Awaitable[Reply]]
NextTool = Callable[[Run, Call], Awaitable[ToolResult]]


class Layer:
    """Override any of the three methods. A layer holds settings only: what it must remember is an event."""

    # Whether it also applies to the agents that this one calls or hands off to, whatever their own layers are.
    inherited: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The name for `--without`: `ask_user` for `AskUser`."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def names(self) -> list[str]:
        """All that `without` accepts: the layer's name, and those of any parts that can be left out alone."""
        return [self.name]

    def without(self, names: Collection[str]) -> Self | None:
        return None if self.name in names else self

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        return await next(run, setup)

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        return await next(run, request)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        return await next(run, call)


def owner(run: Run, layer: Layer) -> Run:
    """The highest run that has this layer: the one that the others inherited it from."""
    return next((above for above in reversed(run.lineage[1:]) if layer in above.setup.layers), run)


def inheriting(own: Sequence[Layer], parents: Sequence[Layer]) -> tuple[Layer, ...]:
    """A child's layers. Those that it inherits go innermost, where they see what really runs."""
    passed_on = [layer for layer in parents if layer.inherited]
    return (*(layer for layer in own if layer not in passed_on), *passed_on)
