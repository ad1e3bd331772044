"""Asking a person. With nobody there, the run waits, and the answer can come days later."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from sprag.checks.permits import AGAIN, NOT_ASKED, NOW_ALLOWED, REFUSED, in_words, lasting, take_effect
from sprag.core.events import Answered, Asked, CallHeld, Event, NoteAdded, RunEnded, RunResumed, Scope
from sprag.core.messages import Call, Note, Part, Text, ToolResult
from sprag.core.run import Run, View
from sprag.core.steps import masked
from sprag.core.tool import call_function
from sprag.errors import Conflict, RunWaiting
from sprag.shell.line import parse
from sprag.util.text import clean, map_strings
from sprag.workspace.boundary import HOST
from sprag.workspace.checkpoints import recorded_for

PLAN_ACCEPTED = "I accept the plan. Carry it out."
WITH_MY_ANSWER = "This goes with my answer."
DENIED = "The user did not allow this call, so it did not run. Don't try to do the same thing another way."


class Questions(View):
    """The question that a run waits on, and those that have been answered."""

    sees = (Asked, Answered, RunResumed)

    def __init__(self) -> None:
        self.latest: Asked | None = None
        self.answered: list[tuple[Asked, Answered]] = []
        # The permits that have been refused since the user's last message. They aren't asked for again.
        self.refused: set[str] = set()
        self.turn = asyncio.Lock()

    @property
    def pending(self) -> Asked | None:
        return self.latest if self.latest and not self.latest.mid_call else None

    def apply(self, event: Event) -> None:
        if isinstance(event, Answered) and self.latest:
            self.answered.append((self.latest, event))
            self.refused.update(() if event.approved else self.latest.permits)
        elif isinstance(event, RunResumed) and event.message:
            self.refused.clear()
        self.latest = event if isinstance(event, Asked) else None


async def ask(run: Run, call: Call, kind: Literal["approval", "question"], text: str, **details: Any) -> Answered:
    """Ask the person, or raise `RunWaiting`. An answer holds for one call, with exactly the arguments shown.

    The `details` are further fields of `Asked`.
    """
    top, questions = run.top, run.top.view(Questions)
    input, text = map_strings([call.input, text], top.secrets.scrub)
    details = {"call_key": details.pop("call_key", "") or run.call_key(call), **details}
    question = Asked(kind=kind, text=text, tool=call.name, input=input, **details)
    async with questions.turn:
        for asked, answered in questions.answered:
            if (asked.call_key, asked.input, asked.text) == (question.call_key, input, text):
                return answered
        # One question at a time, so that there is no doubt which one an answer is for.
        if questions.pending is None:
            top.record(question)
            if top.person and (answer := await call_function(top.person, questions.latest)) is not None:
                words = clean(answer) if isinstance(answer, str) else ""
                _record(top, answer if isinstance(answer, Answered) else Answered(approved=answer is True, text=words))
                return questions.answered[-1][1]
        raise RunWaiting((questions.pending or question).describe())


def _record(run: Run, answer: Answered) -> None:
    run.record(answer)
    take_effect(run, *run.view(Questions).answered[-1])


async def ask_for_host(run: Run, call: Call, host: str) -> bool | None:
    """Ask while the command waits for its connection, if someone is there to answer."""
    permit = f"{HOST}{host}"
    if permit in run.top.view(Questions).refused:
        return False
    if run.top.person:
        with suppress(RunWaiting):
            answer = await ask(run, call, "approval", f"it is reaching {host}", permits=[permit], mid_call=True)
            if answer.text.strip():
                run.tell(answer.text, source="user")
            return answer.approved
    return None


def _given_for(run: Run, call: Call) -> list[str]:
    """The hosts and paths that a person has allowed for this call."""
    key, answered = run.call_key(call), run.top.view(Questions).answered
    return lasting(
        it for asked, answer in answered if answer.approved and asked.call_key == key for it in asked.permits
    )


async def with_permits(
    run: Run, call: Call, result: ToolResult, attempt: Callable[[Call], Awaitable[ToolResult]]
) -> ToolResult:
    """Ask for the permits that a call lacked. If it changed nothing, a yes makes it again."""
    round = run.history.round
    while result.wanted:
        if call.id not in round.held:
            refused = run.top.view(Questions).refused
            if not (wanted := tuple(it for it in result.wanted if it not in (*refused, *_given_for(run, call)))):
                return result.adding(REFUSED.format(what=in_words(result.wanted)), gap="\n")
            if not _was_hindered(run, call, result):
                return result.adding(NOT_ASKED.format(what=in_words(wanted)), gap="\n")
            run.record(CallHeld(call_id=call.id, result=masked(run, replace(result, wanted=wanted))))
        result, is_a_command = round.held[call.id], bool(run.effect_of(call).command)
        has_changed = any(event.changes or event.git for event in recorded_for(run, call))
        has_changed |= result.has_reached_out and not _only_installs(run.effect_of(call).command)
        repeats, what = run.is_read_only(call) or (is_a_command and not has_changed), in_words(result.wanted)
        reason = f"the sandbox kept it from {what}{AGAIN if repeats and is_a_command else ''}"
        answer = await ask(run, call, "approval", reason, permits=result.wanted)
        if not (answer.approved and repeats) or answer.text.strip():
            told = result.adding((NOW_ALLOWED if answer.approved else REFUSED).format(what=what), gap="\n")
            return with_answer(told, answer)
        del round.held[call.id]
        result = await attempt(replace(call, permits=tuple(_given_for(run, call))))
    return result


def _only_installs(line: str) -> bool:
    """Whether a line only fetches packages, which does no harm twice."""
    commands = [it for it in parse(line).commands if it.program not in ("cd", "tail", "head", "grep", "echo")]
    return all(
        re.search(r"\b(pip\d?|uv|poetry|npm|pnpm|yarn|cargo) (pip )?(install|add|sync|ci|fetch)\b", it.plain)
        for it in commands
    )


def _was_hindered(run: Run, call: Call, result: ToolResult) -> bool:
    """Whether a refusal mattered. Many programs try a host in passing, and do as well without it."""
    hosts = [permit.removeprefix(HOST) for permit in result.wanted if permit.startswith(HOST)]
    if result.exit_code != 0 or len(hosts) < len(result.wanted):
        return True
    is_repeated = any(it.input == call.input and old.wanted for it, old in run.history.latest_answers)
    return is_repeated or any(word in result.output or word in str(call.input) for word in ("403", *hosts))


def with_answer(result: ToolResult, answer: Answered) -> ToolResult:
    if not answer.text.strip():
        return result
    return replace(result.adding(f"The user says: {answer.text}"), from_user=answer.text)


def resumption(
    run: Run,
    message: str | None,
    attached: tuple[Part, ...] = (),
    *,
    approve: bool | None = None,
    question: int | None = None,
    scope: Scope = "run",
) -> RunResumed:
    """Answer what the run waits on, or with `question`, only the event of that number. Return how it goes on."""
    pending = run.view(Questions).pending
    if approve and pending is None and run.summary.planning:
        if question not in (None, *(ended.seq for ended in run.events(RunEnded)[-1:])):
            raise Conflict("The plan has changed since you saw it. Read it again.")
        return RunResumed(message=f"{PLAN_ACCEPTED} {message or ''}".strip(), attached=attached, plan=False)
    if approve is not None:
        if pending is None or question not in (None, pending.seq):
            raise Conflict(f"The run {run.id} is not waiting for {'that ' if pending else ''}approval.")
        if approve and pending.kind != "approval":
            raise Conflict(f"The run {run.id} is not waiting for approval. Give your answer as a message.")
    # After a cancel, a message says how to go on. It is no denial of the call that was waiting.
    is_withdrawn = pending and pending.kind == "approval" and run.summary.status == "cancelled"
    if pending and (approve is not None or (message and not is_withdrawn)):
        _record(run, Answered(approved=bool(approve), text=message or "", scope=scope))
        if attached:  # As a message of the user's, they would keep the call from getting its answer.
            files = (replace(part, text=run.mask(part.text)) for part in attached)
            run.record(NoteAdded(note=Note((Text(WITH_MY_ANSWER), *files), source="answer")))
        return RunResumed()
    return RunResumed(message=message, attached=attached)
