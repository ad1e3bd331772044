"""Tells the model when it is to plan and not to act. The run itself sees to it that nothing can be written."""

from typing import Any

from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup

PLAN = (
    "Don't do the work yet. You can read and run commands, but nothing can be written. Look into the task, then answer "
    "with a plan for the user to accept, or with the answer if they only asked a question."
)
OVER = "Planning is over, and you can write again."


class Planning(Layer):
    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        told = run.history.standing().get(self.name)
        if run.summary.planning != (told is not None and told.text == PLAN):
            run.tell(PLAN if run.summary.planning else OVER, source=self.name, topic=self.name)
        return await next(run, setup)
