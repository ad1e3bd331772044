import re

import pytest

from sprag.testing import call


def test_instructions_come_from_the_root_down_in_every_request(play, repository):
    (repository / "a" / "b").mkdir(parents=True)
    for name, text in {
        "AGENTS.md": "ROOT",
        "CLAUDE.md": "BESIDE",
        "a/CLAUDE.md": "MIDDLE",
        "a/b/AGENTS.md": "LEAF",
    }.items():
        (repository / name).write_text(text)
    model = play(call("run_bash", command="true"), workspace=repository / "a" / "b")
    for request in model.requests:
        assert re.findall("^[A-Z]+$", request.system, re.MULTILINE) == ["ROOT", "BESIDE", "MIDDLE", "LEAF"]


@pytest.mark.parametrize(
    ("name", "data"), [("AGENTS.md", b"\xef\xbb\xbf\r\nOne.\r\nTwo.\r\n\r\n"), ("agents.md", b"One.\nTwo.")]
)
def test_the_file_is_read_however_it_was_saved(play, workspace, name, data):
    (workspace / name).write_bytes(data)
    assert f"{name}:\nOne.\nTwo.\n(End of {name}.)" in play().requests[0].system


@pytest.mark.parametrize("text", ["Use tabs.", "Use spaces."])
def test_a_change_arrives_once_as_a_note_and_leaves_the_prefix_alone(play, workspace, text):
    (workspace / "AGENTS.md").write_text("Use spaces.\n\nNever test.")

    def user_saves(request):
        (workspace / "AGENTS.md").write_text(text)
        return call("run_bash", command="echo 1")

    model = play(user_saves, call("run_bash", command="echo 2"))
    assert len({request.system for request in model.requests}) == 1
    assert [note.splitlines()[-2] for note in model.notes[1:]] == [text]


@pytest.mark.parametrize(
    "step",
    [
        call("read_file", path="api/v1/a.py"),
        call("run_bash", command="cd api/v1 && ls"),
        call("run_bash", command="d=api; touch $d/new"),
    ],
)
def test_a_deeper_file_arrives_when_the_agent_first_works_there(play, workspace, step):
    for name in ("api/AGENTS.md", "api/v1/a.py", "web/AGENTS.md"):
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).write_text(f"Text of {name}")
    model = play(call("run_bash", command="ls"), step, call("read_file", path="api/v1/a.py"))
    assert "Text of api/AGENTS.md" not in str(model.requests[1].messages) + model.requests[1].system
    assert [note.splitlines()[1] for note in model.notes[1:]] == ["Text of api/AGENTS.md"]
