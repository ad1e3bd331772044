import subprocess
import sys
from datetime import datetime

from icalendar import Calendar
from support import ROOT
from support.server import use


def test_the_picnic_is_refused_in_the_evening_and_booked_in_the_afternoon(server, workspace, monkeypatch):
    monkeypatch.setenv("SPRAG_MODEL", "openai:scripted")
    attempts = [use("add_to_calendar", title="Picnic; bring\nfood", start=f"2027-01-02T{hour}:00") for hour in (18, 16)]
    server.script(use("get_forecast", city="Austin"), *attempts, "Booked for 4 pm.")
    done = subprocess.run([sys.executable, ROOT / "examples/picnic.py"], capture_output=True, text=True)
    assert (done.stdout, "Nothing was booked" in server.last) == ("Booked for 4 pm.\n", True)
    [file] = workspace.iterdir()
    [event] = Calendar.from_ical(file.read_bytes()).walk("VEVENT")
    assert (event["summary"], event.decoded("dtend")) == ("Picnic; bring\nfood", datetime(2027, 1, 2, 17))
