"""A client that knows nothing of Sprag drives `sprag acp`."""

import json
import subprocess
import sys

import pytest
from support import processes_with, unique_seconds, wait_until
from support.server import use

pytestmark = pytest.mark.agents
ACPX = ["acpx", "--agent", f"{sys.executable} -m sprag acp", "--approve-all", "--format", "json", "--ttl", "1"]


def acpx(*words):
    done = subprocess.run([*ACPX, *words], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def has_let_go():
    """acpx ends an idle agent after its --ttl, and can lose a prompt that comes at that moment."""
    return not set(processes_with("acp")) & set(processes_with("sprag"))


def test_an_edit_an_approval_a_cancel_and_a_load(server, repository, home):
    (repository / "sprag.toml").write_text('[approvals]\nask = ["touch *"]\n')
    seconds = unique_seconds()
    server.script(use("edit_file", path="README.md", old="A", new="The"), use("run_bash", command="touch a"), "Edited.")
    server.script(use("run_bash", command=f"sleep {seconds}"), "Loaded.")
    acpx("sessions", "new")
    traffic = acpx("prompt", "Edit it.")
    assert ('"newText":"The project.\\n"' in traffic, "session/request_permission" in traffic) == (True, True)
    assert (repository / "a").exists()

    wait_until(has_let_go)
    with subprocess.Popen([*ACPX, "prompt", "Wait."], stdout=subprocess.PIPE, text=True) as waiting:
        wait_until(lambda: processes_with(seconds))
        acpx("cancel")
        assert json.loads(waiting.communicate(timeout=60)[0].splitlines()[-1])["result"]["stopReason"] == "cancelled"

    wait_until(has_let_go)
    assert "session/load" in acpx("prompt", "Go on.")
    assert (processes_with(seconds), "Edited." in server.last) == ([], True)
