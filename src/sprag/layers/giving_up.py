"""Gives the model a way to say that it has failed, so that an honest "I couldn't" doesn't end as a completed run."""

import re
from typing import Any

from sprag.core.layer import Layer, NextRun, NextTool
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run, Setup
from sprag.errors import GaveUp
from sprag.util.text import clip

INSTRUCTION = "If you stop before the task is done, start your answer with NOT DONE."
REMINDER = "If the task needs this, make a corrected call. Only if you can't, start your answer with NOT DONE."
TRY_AGAIN = "The run has been resumed, and what was in the way may be gone. Try again."
_ADMISSION = re.compile(r"[\s*_#`]*NOT DONE\b")


class GivingUp(Layer):
    """Applies to agents that work on files and answer in words. An `output_type` can have a field for failure."""

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.workspace is None or setup.output:
            return await next(run, setup)
        if run.history.final_reply and _ADMISSION.match(run.history.final_reply.text):
            run.tell(TRY_AGAIN, source=self.name)
        answer = await next(run, setup.adding(INSTRUCTION))
        if isinstance(answer, str) and _ADMISSION.match(answer):
            raise GaveUp(f"The model gave up: {clip(answer, 1500)}")
        return answer

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        result = await next(run, call)
        # What the user has refused is not to be tried in a corrected form.
        if not result.is_error or result.denied or run.setup.output:
            return result
        effect = run.effect_of(call)
        return result.adding(REMINDER, model_only=True) if effect.command or effect.edit else result
