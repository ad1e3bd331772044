import pytest

from sprag.testing import call


def test_instructions_come_from_the_root_down_in_every_request(play, repository):
    (repository / "a" / "b").mkdir(parents=True)
    for name, text in {
        "AGENTS.md": "ROOT",
        "CLAUDE.md": "SHADOWED",
        "a/CLAUDE.md": "MIDDLE",
        "a/b/AGENTS.md": "LEAF",
    }.items():
        (repository / name).write_text(text)
    model = play(call("run_bash", command="true"), workspace=repository / "a" / "b")
    for request in model.requests:
        assert [word for word in request.system.split() if word.isupper()] == ["ROOT", "MIDDLE", "LEAF"]


@pytest.mark.parametrize(
    ("name", "data"), [("AGENTS.md", b"\xef\xbb\xbf\r\nOne.\r\nTwo.\r\n\r\n"), ("agents.md", b"One.\nTwo.")]
)
def test_the_file_is_read_however_it_was_saved(play, workspace, name, data):
    (workspace / name).write_bytes(data)
    assert play().requests[0].system.endswith(f"{name}:\nOne.\nTwo.\n(End of {name}.)")


@pytest.mark.parametrize("text", ["Use tabs.", "Use spaces."])
def test_a_change_arrives_once_as_a_note_and_leaves_the_prefix_alone(play, workspace, text):
    (workspace / "AGENTS.md").write_text("Use spaces.\n\nNever test.")

    def user_saves(request):
        (workspace / "AGENTS.md").write_text(text)
        return call("run_bash", command="echo 1")

    model = play(user_saves, call("run_bash", command="echo 2"))
    assert len({request.system for request in model.requests}) == 1
    assert [note.splitlines()[-2] for note in model.notes[1:]] == [text]
