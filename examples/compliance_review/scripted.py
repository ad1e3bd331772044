"""A scripted model, for trying the application without a key. It judges nothing: it replays the planted findings."""

import asyncio
from pathlib import Path

from sprag import ModelError
from sprag.testing import ScriptedModel, call

SAMPLES = Path(__file__).with_name("invented_reports")
PAUSE = 0.25
# For each sample: the words to search for, the section, the severity, the report's words and the recommendation.
PLANTED = {
    "harbour-car-park.txt": [
        (
            "concrete cover chloride",
            "3.2",
            "high",
            "Cover to the top reinforcement is 25 mm",
            "Increase the cover to 45 mm.",
        ),
        ("parking live load", "2.1", "high", "designed for a live load of 2.0 kPa", "Redesign the decks for 2.5 kPa."),
        ("barrier height", "6.1", "medium", "Perimeter barriers are 950 mm high", "Raise the barriers to 1100 mm."),
    ],
    "school-library.txt": [
        (
            "library stack live load",
            "2.1",
            "high",
            "stack room floor is designed for 4.0 kPa",
            "Redesign the floor for 7.2 kPa.",
        ),
        ("beam deflection", "4.1", "low", "live-load deflection is span/290", "Stiffen the beams to span/360."),
    ],
    "garden-office.txt": [],
}


class _Reviewer(ScriptedModel):
    """Its next reply depends only on how many it has given, so it resumes as a real model would."""

    async def reply(self, request, on_text):
        await asyncio.sleep(PAUSE)
        script = [["I'll start by reading the report.", call("read_report")]]
        if results := [message for message in request.messages if message.role == "results"]:
            script += _script_for(results[0].answers[0][1].text)
        step = script[min(sum(message.role == "reply" for message in request.messages), len(script) - 1)]
        return await ScriptedModel(step).reply(request, on_text)


def _script_for(first_part):
    words = first_part.split()[4:]
    name = next((name for name in PLANTED if (SAMPLES / name).read_text(encoding="utf-8").split() == words), None)
    if name is None:
        raise ModelError(
            "The scripted model knows only the sample reports. Start without --scripted for others.", "refusal"
        )
    script = [call("search_code", query="footing depth")]
    for query, section, severity, quotation, advice in PLANTED[name]:
        finding = call("record_finding", severity=severity, quotation=quotation, section=section, recommendation=advice)
        script += [
            call("search_code", query=query),
            call("lookup_section", section=section),
            [f"That breaks {section}.", finding],
        ]
    script += [] if PLANTED[name] else [call("declare_no_risk")]
    return [*script, f"This scripted review replayed {len(PLANTED[name])} planted findings."]


def scripted_reviewer():
    return _Reviewer(name="scripted")
