"""A user who works in the project while the agent does."""

import asyncio
import threading
import time
from contextlib import contextmanager

from sprag.journal import SqliteJournal
from sprag.testing import call
from sprag.workspace import undo
from support import wait_until

# Checkpoints leave this folder out, so the two can signal through it.
PAUSE = "(mkdir -p .mypy_cache; cd .mypy_cache; touch paused; until rm go 2>/dev/null; do sleep 0.02; done)"
BIG = b"id,total\n" * 2_400_000


def shell(command):
    return call("run_bash", command=command)


def during_the_pause(workspace, action):
    wait_until((workspace / ".mypy_cache/paused").exists)
    (workspace / ".mypy_cache/paused").unlink()
    time.sleep(0.3)
    try:
        action()
    finally:
        (workspace / ".mypy_cache/go").touch()


@contextmanager
def meanwhile(workspace, action):
    """Act as the user once a command or hook in the block comes to `PAUSE`."""
    thread = threading.Thread(target=during_the_pause, args=[workspace, action])
    thread.start()
    yield
    thread.join()


def take_back(model, action=undo.undo, **options):
    journal = SqliteJournal()
    with undo.open_run(journal, journal.summary(model.result.id)) as run:
        return asyncio.run(action(run, **options))


def notices(model):
    return " ".join(event.text for event in SqliteJournal().read(model.result.id) if event.type == "notice")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder, *names):
    return [(folder / name).read_text() if (folder / name).exists() else None for name in names]
