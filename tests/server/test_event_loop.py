"""One run's git commands and file walks must not hold up the others, so none happens on a server's event loop."""

import asyncio
import json
import os
import traceback

import pytest
from fastapi.testclient import TestClient
from support import wait_until
from support.sharing import write

from sprag import Agent, Guard, Hook, Sandbox, default_layers
from sprag.checks.claude.settings import ClaudeSettings
from sprag.server import Service
from sprag.testing import ScriptedModel, call
from sprag.util.git import Git

SET_UP = {
    "AGENTS.md": "Be brief.\n",
    "app/AGENTS.md": "Test it.\n",
    "app/test_it.py": "assert True\n",
    "private/notes.txt": "Mine.\n",
    ".gitignore": "private\n",
    ".claude/rules/python.md": "---\npaths: '*.py'\n---\nUse types.\n",
    ".claude/skills/release/SKILL.md": "How to release.\n",
    ".claude/agents/reviewer.md": "Review the code.\n",
    ".claude/settings.json": json.dumps({"permissions": {"deny": ["Read(**/notes.txt)"]}}),
}


@pytest.fixture
def on_the_loop(monkeypatch):
    """The places from which git was started, or a folder walked, in a thread that runs an event loop."""
    places = set()

    def spy(real):
        def noting(*args, **options):
            if asyncio._get_running_loop():
                own = [it.name for it in traceback.extract_stack() if "/sprag/" in it.filename]
                places.add(" > ".join(own[-6:]))
            return real(*args, **options)

        return noting

    monkeypatch.setattr(Git, "start", spy(Git.start))
    for name in ("walk", "scandir"):
        monkeypatch.setattr(os, name, spy(getattr(os, name)))
    return places


def test_a_served_run_starts_git_and_walks_folders_only_in_threads(any_observer, repository, git, on_the_loop):
    write(repository, SET_UP)
    git("add", ".")
    git("commit", "-qm", "Set up")
    commands = [
        "echo TODO > app/a.py && git add -A && git commit -qm 'Add a'",
        "echo > app/test_it.py",
        "echo ok > app/b.py && git add -A && git commit -qm Wrong",
        "echo PASSWORD=hunter-two > .env.local",
        "rm -r app/missing; git stash; git stash pop",
    ]
    model = ScriptedModel(
        *(call("run_bash", command=command) for command in commands),
        "NOT DONE: no.",
        call("delegate", task="Look.", agent="reviewer", read_only=True),
        "Fine.",
        call("write_file", path="app/c.py", content="ok\n"),
        "Done.",
        json.dumps({"step": 1, "id": "no-todo", "incident": "A TODO.", "rule": "Leave no TODO.", "adds": "TODO"}),
    )
    layers = default_layers(
        guards=[Guard("finish", adds="TODO"), Guard("keep-tests", removes="assert")],
        hooks=[Hook("review", "before_commit", lambda event: "app/b.py" not in event.files)],
        claude=ClaudeSettings.load(repository),
    )
    sandbox = Sandbox(tier=os.environ.get("SPRAG_SANDBOX", "auto"))
    agent = Agent(model, workspace=repository, layers=layers, attempts=2, sandbox=sandbox)
    service = Service(agent, token="t", hosts=["testserver"])
    object.__setattr__(service.serving, "is_the_projects", True)

    with TestClient(service.app(), headers={"Authorization": "Bearer t"}) as client:
        path = f"/api/runs/{client.post('/api/runs', json={'task': 'Go.'}).json()['id']}"
        wait_until(lambda: client.get(path).json()["status"] not in ("queued", "running"))
        assert client.get(path).json()["status"] == "completed"
        events = client.get(f"{path}/events").text
        assert [
            it for it in ('"rule":"finish"', '"rule":"keep-tests"', "The commit was taken back") if it not in events
        ] == []
        assert [file["path"] for file in client.get(f"{path}/diff").json()] == ["app/c.py"]
        assert client.post(f"{path}/apply").json()["applied"] == ["app/c.py"]
        proposal = client.post(f"{path}/lessons", json={"complaint": "It left a TODO."}).json()["proposal"]
        assert client.post(f"{path}/lessons", json=proposal | {"save": True}).json()["saved"]
    assert sorted(on_the_loop) == []
