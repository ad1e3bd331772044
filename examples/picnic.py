"""Plan a picnic with two tools of your own. The calendar refuses the evening, so the model has to adapt.

SPRAG_MODEL=anthropic:claude-sonnet-5-6 python examples/picnic.py
"""

import os
import sys
import uuid
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from icalendar import Calendar, Event

from sprag import Agent, SpragError, ToolError, events, models, tool

OPENS, CLOSES = time(9), time(17)
SKIES = ["rain", "sunny", "thunderstorms", "cloudy"]


@tool(read_only=True)
def get_forecast(city: str) -> dict[str, str]:
    """The weather in a city on each of the next four days. If the user named no city, ask; do not guess."""
    # Invented weather: a real program would call a weather service here.
    return {str(date.today() + timedelta(days=ahead)): sky for ahead, sky in enumerate(SKIES, start=1)}


def add_to_calendar(title: str, start: datetime, hours: float = 1) -> str:
    """Put an event in the user's calendar.

    Args:
        start: Local date and time, such as 2027-05-14T12:30.
    """
    end = start + timedelta(hours=hours)
    if not (start < end and start.date() == end.date() and start.time() >= OPENS and end.time() <= CLOSES):
        raise ToolError(
            f"Nothing was booked: events must lie within {OPENS:%H:%M} to {CLOSES:%H:%M}. Try another time."
        )
    calendar = Calendar(prodid="-//Sprag//Picnic example//EN", version="2.0")
    event = Event(summary=title, uid=str(uuid.uuid4()))
    for name, moment in {"dtstamp": datetime.now(UTC), "dtstart": start, "dtend": end}.items():
        event.add(name, moment)
    calendar.add_component(event)
    path = Path(f"picnic-{start:%Y-%m-%d-%H%M}.ics")
    path.write_bytes(calendar.to_ical())
    return f"Booked for {start:%A %d %B, %H:%M}, in {path}."


def show(event: events.Event) -> None:
    if isinstance(event, events.CallFinished):
        print(f"{event.name}: {event.result.text!r}", file=sys.stderr)


if __name__ == "__main__":
    task = "Book a picnic in Austin on the next sunny day, at 6 pm or as near to that as my calendar allows."
    try:
        agent = Agent(os.environ.get("SPRAG_MODEL") or models.default_name(), tools=[get_forecast, add_to_calendar])
        print(agent.run_sync(task, on_event=show).output)
    except SpragError as error:
        sys.exit(str(error))
