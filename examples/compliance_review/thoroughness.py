"""What the model has really been shown, and what a review that has ended still lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher

from sprag import Call, Layer, Results, Run, ToolResult, events

from .report import Report
from .store import Store

PART = 4000
_OVERLAP = 300
_ALIKE, _THE_SAME = 0.6, 0.95


def parts(text: str) -> list[str]:
    """They overlap, so that no sentence is only ever seen cut in two."""
    return [text[start : start + PART + _OVERLAP] for start in range(0, max(1, len(text) - _OVERLAP), PART)]


@dataclass(frozen=True)
class Shown(Layer):
    """It goes innermost, where a request is as the model gets it: perhaps compacted, or with a picture left out."""

    store: Store
    report_of: Callable[[Run], Report]

    async def wrap_model(self, run, request, next):
        reply = await next(run, request)
        latest = [message for message in request.messages if isinstance(message, Results)][-1:]
        for call, result in (answer for message in latest for answer in message.answers if not answer[1].is_error):
            if call.name == "read_report":
                part = int(call.input.get("part") or 1)
                if run.mask(parts(self.report_of(run).text)[part - 1]) in result.text:
                    self.store.mark_read(run.id, part)
            elif call.name == "look_at_picture" and result.media:
                self.store.mark_seen(run.id, int(call.input["number"]))
        return reply


def calls_of(run: Run, name: str) -> list[tuple[Call, ToolResult]]:
    results = {event.call_id: event.result for event in run.events(events.CallFinished)}
    calls = [call for event in run.events(events.Replied) for call in event.reply.calls]
    return [(call, results[call.id]) for call in calls if call.name == name and call.id in results]


def pictures_named(run: Run, tool: str) -> set[str]:
    return {str(call.input.get("number")) for call, _ in calls_of(run, tool)}


def refused_findings(run: Run) -> list[Call]:
    """The findings that were refused and not given again. One that is accepted mends the refusal most like it."""
    refused: list[Call] = []
    for call, result in calls_of(run, "record_finding"):
        if result.is_error:
            refused = [*(other for other in refused if _likeness(call, other) < 1 + _THE_SAME), call]
        elif refused and _likeness(call, nearest := max(refused, key=lambda other: _likeness(call, other))) >= _ALIKE:
            refused.remove(nearest)
    return refused


def _likeness(one: Call, other: Call) -> float:
    """From 0 to 1 for their quotations, and 1 more if their sections are the same."""
    quotations = (str(call.input.get("quotation"))[:500].lower() for call in (one, other))
    return SequenceMatcher(None, *quotations).ratio() + (one.input.get("section") == other.input.get("section"))


def gaps(run: Run, report: Report, store: Store) -> str:
    """Why the review can't be taken as whole, if it can't."""
    seen, unreadable = store.pictures_seen(run.id), pictures_named(run, "declare_unreadable")
    unseen = [
        picture.name
        for number, picture in enumerate(report.pictures, 1)
        if not picture.is_decoration and (number not in seen or str(number) in unreadable)
    ]
    found = [f"The model could not see {', '.join(unseen)}."] if unseen else []
    for call in refused_findings(run):
        quotation, section = str(call.input.get("quotation"))[:200], str(call.input.get("section"))[:50]
        found.append(f"A finding was refused and never mended, so check it yourself: “{quotation}”, section {section}.")
    return "\n".join(found)
