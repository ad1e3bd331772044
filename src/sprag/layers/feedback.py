"""Tells the model when what it stopped with is no answer, and lets it try again."""

from dataclasses import dataclass
from typing import Any

from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup
from sprag.errors import NotAnAnswer


@dataclass(frozen=True)
class Feedback(Layer):
    """Gives more `chances`. Without this layer, the first empty, cut-off or invalid answer fails the run."""

    chances: int = 3

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        in_a_row = 0
        while True:
            calls_before = len(run.history.call_ids)
            try:
                return await next(run, setup)
            except NotAnAnswer as problem:
                in_a_row = in_a_row + 1 if len(run.history.call_ids) == calls_before else 1
                if in_a_row > self.chances:
                    problem.args = (f"{problem} It was told so {self.chances} times, to no effect.",)
                    raise
                run.tell(problem.advice, source=self.name)
