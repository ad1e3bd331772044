"""Keeps a run that has failed from ending as completed. The model can say that it has, and in doubt it is asked."""

import re
from typing import Any, Literal

from sprag.core.events import Event, HookRan
from sprag.core.layer import Layer, NextRun
from sprag.core.messages import Note, Request, Results
from sprag.core.run import Run, Setup
from sprag.core.steps import call_model, stack
from sprag.errors import GaveUp
from sprag.util.text import clip

INSTRUCTION = "If you stop before the task is done, start your answer with NOT DONE."
TRY_AGAIN = "The run has been resumed, and what was in the way may be gone. Try again."
QUESTION = "Is the task done? Answer DONE or NOT DONE, and nothing else."
PURPOSE = "verdict"
_ADMISSION = re.compile(r"^[ \t*_#`]*NOT DONE\b", re.MULTILINE)
_NOT_DONE = re.compile(r"not[\W_]+(yet[\W_]+)?done", re.IGNORECASE)
_DONE = re.compile(r"[\W_]*(yes\W+)?((the task|it) is )?done[*_`]*([.!,]|\s*$|\s*\n|\s+[-\u2013\u2014])", re.IGNORECASE)
_DOUBT = re.compile(
    rf"{_NOT_DONE.pattern}|\bI (could not|couldn.t|was unable|am unable|can.?t|cannot)\b", re.IGNORECASE
)
_QUOTED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


class Confirmed(Event):
    """What the model said when it was asked whether the task is done."""

    type: Literal["confirmed"] = "confirmed"
    done: bool
    text: str


class GivingUp(Layer):
    """Applies to agents that work on files and answer in words. An `output_type` can have a field for failure."""

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.workspace is None or setup.output:
            return await next(run, setup)
        if run.history.final_reply and _has_given_up(run, run.history.final_reply.text):
            run.tell(TRY_AGAIN, source=self.name)
        answer = await next(run, setup.adding(INSTRUCTION))
        if isinstance(answer, str) and _admits(answer):
            raise GaveUp(f"The model gave up: {clip(answer, 1500)}")
        if isinstance(answer, str) and _is_in_doubt(run, answer) and not await self._confirms(run):
            raise GaveUp(
                f"Asked whether the task is done, the model didn't say DONE. Its answer was: {clip(answer, 4000)}"
            )
        return answer

    async def _confirms(self, run: Run) -> bool:
        """Ask aside, so that the conversation still ends with the answer."""
        history, layers = run.history, run.setup.layers
        inner = layers[layers.index(self) + 1 :] if self in layers else layers
        ask = stack([layer.wrap_model for layer in inner], call_model)
        messages = [*history.messages, Note(QUESTION, self.name)]
        reply = await ask(run, Request(run.setup.model, history.system, history.tools, messages, PURPOSE))
        said = reply.text.rpartition("</think>")[2]
        done = bool(_DONE.match(said)) and not (reply.calls or _NOT_DONE.search(said))
        run.record(Confirmed(done=done, text=clip(reply.text, 1500)))
        return done


def _admits(answer: str) -> bool:
    return bool(_ADMISSION.search(_QUOTED.sub("", answer)))


def _has_given_up(run: Run, answer: str) -> bool:
    """Whether the answer that the conversation ends with has already failed the run."""
    asked = run.events(Confirmed)
    return bool(_admits(answer) or (asked and not asked[-1].done and asked[-1].seq > run.history.round.seq))


def _is_in_doubt(run: Run, answer: str) -> bool:
    """Whether nobody and nothing has looked at the work, and the record since the user's message speaks against it."""
    is_a_subagent = run.parent is not None and bool(run.parent.history.round.calls)
    if run.attended or run.checked or run.read_only or is_a_subagent:
        return False
    for message in reversed(run.history.messages):
        if isinstance(message, Results):
            actions = [result for call, result in message.answers if not run.is_read_only(call)]
            failed = message.answers[-1][1].is_error or any(result.is_error for result in actions[-1:])
            hooks = [it for it in run.events(HookRan)[-20:] if it.call_id == message.answers[-1][0].id]
            return failed or any(hook.outcome != "passed" for hook in hooks) or bool(_DOUBT.search(answer))
        if isinstance(message, Note) and message.source == "user":
            break
    return True
