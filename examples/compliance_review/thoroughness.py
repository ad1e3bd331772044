"""A report in parts, what the model has really been shown of them, and what a review that has ended still lacks."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches

from sprag import Call, Layer, Results, Run, ToolResult, events

from .report import Report
from .store import Store

PART = 4000
RECORDED = "Recorded."
_OVERLAP = 300
_MOST_PICTURES = 4
_ALIKE, _THE_SAME = 0.5, 0.95


@dataclass(frozen=True)
class Part:
    text: str
    pictures: list[int]


def parts(report: Report) -> list[Part]:
    """Their texts overlap, so that no sentence is only ever seen cut in two. Each has the pictures that go with it."""
    found, starts = [], range(0, max(1, len(report.text) - _OVERLAP), PART)
    for start in starts:
        numbered = enumerate(report.pictures, 1)
        own = [number for number, it in numbered if min(it.position // PART * PART, starts[-1]) == start]
        found.append(Part(report.text[start : start + PART + _OVERLAP], own[:_MOST_PICTURES]))
        found += [Part("", own[at : at + _MOST_PICTURES]) for at in range(_MOST_PICTURES, len(own), _MOST_PICTURES)]
    return found


@dataclass(frozen=True)
class Shown(Layer):
    """It goes innermost, where a request is as the model gets it: perhaps compacted, or with a picture left out."""

    store: Store
    report_of: Callable[[Run], Report]

    async def wrap_model(self, run, request, next):
        reply = await next(run, request)
        latest = [message for message in request.messages if isinstance(message, Results)][-1:]
        for call, result in (answer for message in latest for answer in message.answers):
            if call.name == "read_report" and not result.is_error:
                self._note(run, int(call.input.get("part") or 1), result)
        return reply

    def _note(self, run: Run, number: int, result: ToolResult) -> None:
        part = parts(self.report_of(run))[number - 1]
        if run.mask(part.text) in result.text:
            self.store.mark_read(run.id, number)
        for picture in part.pictures:
            if any(media.text.startswith(f"[No. {picture},") for media in result.media):
                self.store.mark_seen(run.id, picture)


def calls_of(run: Run, name: str) -> list[tuple[Call, ToolResult]]:
    results = {event.call_id: event.result for event in run.events(events.CallFinished)}
    calls = [call for event in run.events(events.Replied) for call in event.reply.calls]
    return [(call, results[call.id]) for call in calls if call.name == name and call.id in results]


def refused_findings(run: Run, report: Report) -> list[Call]:
    """The findings that were refused and not given again. A new one mends at most one refusal."""
    refused: list[Call] = []
    for call, result in calls_of(run, "record_finding"):
        quotation = _quotation(call)
        if result.is_error:
            refused = [*(it for it in refused if _likeness(quotation, _quotation(it)) < _THE_SAME), call]
        elif result.text == RECORDED and (mended := [it for it in refused if _mends(call, it, report)]):
            refused.remove(max(mended, key=lambda it: _likeness(quotation, _quotation(it))))
    return refused


def _mends(accepted: Call, refused: Call, report: Report) -> bool:
    """Whether both are about the same words: no other sentence of the report is more like the refused ones."""
    right, wrong = _quotation(accepted), _quotation(refused)
    if right in wrong or wrong in right:
        return True
    sentences = re.split(r"(?<=[.;:]) ", " ".join(report.text.lower().split()))
    nearest = next(iter(get_close_matches(wrong, sentences, 1, 0.3)), "")
    return right in nearest or _likeness(wrong, right) >= max(_ALIKE, _likeness(wrong, nearest))


def _quotation(call: Call) -> str:
    return " ".join(str(call.input.get("quotation")).lower().split())[:500]


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()


def gaps(run: Run, report: Report, store: Store) -> str:
    """Why the review can't be taken as whole, if it can't."""
    seen = store.pictures_seen(run.id)
    unreadable = {str(call.input.get("number")) for call, _ in calls_of(run, "declare_unreadable")}
    unseen = [
        picture.name
        for number, picture in enumerate(report.pictures, 1)
        if (str(number) in unreadable if number in seen else not picture.is_optional)
    ]
    found = [f"The model could not see {', '.join(unseen)}."] if unseen else []
    for call in refused_findings(run, report):
        quotation, section = str(call.input.get("quotation"))[:200], str(call.input.get("section"))[:50]
        found.append(f"A finding was refused and never mended, so check it yourself: “{quotation}”, section {section}.")
    return "\n".join(found)
