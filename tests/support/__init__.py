import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KEY = "sk-test-0123456789abcdef0123456789"


def needed(found, why_not):
    """Skip the test for want of a program, except in CI, where that is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why_not)
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class HeldRequests:
    """Keeps a page's requests to some addresses from the server, until `release` is called."""

    def __init__(self, page, pattern):
        self.waiting, self.is_released = [], False
        page.route(pattern, self.take)

    def take(self, route):
        if self.is_released:
            route.continue_()
        else:
            self.waiting.append(route)

    def release(self):
        self.is_released = True
        for route in self.waiting:
            route.continue_()


def processes_with(word):
    """The ids of live processes that have this word among their arguments."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            if word.encode() in Path("/proc", name, "cmdline").read_bytes().split(b"\0"):
                found.append(int(name))
        except OSError:
            continue
    return found


def unique_seconds():
    """A long sleep that no other test's process shares."""
    return f"600.{time.time_ns()}"


def events_of(agent, run_id, type=None):
    return [event for event in agent.journal.read(run_id) if type in (None, event.type)]


def stored_bytes(tmp_path):
    """All that is in SPRAG_HOME. A server may be deleting files meanwhile, and what is gone is not stored."""
    contents = []
    for folder, _, names in os.walk(tmp_path / "state"):
        for name in names:
            with suppress(FileNotFoundError):
                contents.append(Path(folder, name).read_bytes())
    return b"".join(contents)


def tree(folder):
    """Each file's bytes and mode, and each link's target, outside `.git`."""
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode)
        for path in folder.rglob("*")
        if ".git" not in path.parts and (path.is_symlink() or path.is_file())
    }


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")
