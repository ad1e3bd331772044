import os

import pytest

from sprag.testing import call
from sprag.util.text import MASK
from sprag.workspace.checkpoints import objects_of, run_ref


@pytest.fixture
def edit(play, workspace):
    def run(before, old, new, **options):
        (workspace / "f").write_bytes(before)
        [result] = play(call("edit_file", path="f", old=old, new=new, **options)).results
        return result, (workspace / "f").read_bytes()

    return run


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\nc", "a\nb", "x\ny\nz", b"\xef\xbb\xbfx\r\ny\r\nz\r\nc"),
        (b"a\r\nb\nc\r\n", "b", "x\ny", b"a\r\nx\ny\nc\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc", "a\nB\nc", b"a\r\nB\nc\r\n"),
        (b"a\r\nb\r\n", "\nb", "\nc", b"a\r\nc\r\n"),
        (b"caf\xe9 a\x0c", "a\x0c", r"\1 \g<0>", b"caf\xe9 \\1 \\g<0>"),
    ],
)
def test_an_edit_changes_only_the_text_asked_for(edit, before, old, new, after):
    assert edit(before, old, new)[1] == after


@pytest.mark.parametrize(
    ("before", "old", "lesson"),
    [
        (b"x = 1\ny = 2\nx = 1\n", "x = 1", "2 times, at lines 1, 3"),
        (b"aaa", "aa", "2 times"),
        (b"def total(items):\n    return 0\n", "def totl(item):", "line 1:\ndef total(items):"),
        (b"a", "", "must be text from the file"),
        ("hello".encode("utf-16"), "h", "binary"),
    ],
)
def test_an_edit_that_is_unclear_is_refused_with_the_file_untouched(edit, before, old, lesson):
    result, after = edit(before, old, "new")
    assert (result.is_error, lesson in result.text, after) == (True, True, before)


def test_replace_all(edit):
    assert edit(b"a b a", "a", "c", replace_all=True)[1] == b"c b c"


def test_a_rewrite_keeps_the_mode_the_link_and_the_line_ends(play, workspace):
    (workspace / "run.sh").write_bytes(b"\xef\xbb\xbfold\r\n")
    (workspace / "run.sh").chmod(0o750)
    (workspace / "link").symlink_to("run.sh")
    play(call("write_file", path="link", content="new\n"))
    assert (workspace / "run.sh").read_bytes() == b"\xef\xbb\xbfnew\r\n"
    assert ((workspace / "run.sh").stat().st_mode & 0o777, (workspace / "link").is_symlink()) == (0o750, True)


@pytest.mark.parametrize("path", ["../x", "{outside}/x", "out/x", "dangling", "a/../../x", "~/x"])
def test_a_write_that_leads_out_is_refused_and_says_where_the_workspace_is(
    play, workspace, tmp_path, monkeypatch, path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (workspace / "out").symlink_to(tmp_path)
    (workspace / "dangling").symlink_to(tmp_path / "x")
    [result] = play(call("write_file", path=path.format(outside=tmp_path), content="x")).results
    assert (result.is_error, str(workspace) in result.text, (tmp_path / "x").exists()) == (True, True, False)


def test_an_absolute_path_inside_is_fine(play, workspace):
    play(call("write_file", path=str(workspace / "a" / "b.txt"), content="x"))
    assert (workspace / "a" / "b.txt").read_text() == "x"


@pytest.mark.parametrize(
    "path", ["sprag.toml", "agents.md", "sub/AGENTS.md", ".sprag/rules/x.toml", ".git/config", "a\0b"]
)
def test_the_harness_cannot_be_written(play, workspace, path):
    assert play(call("write_file", path=path, content="x"), without=["approvals"]).results[0].is_error
    assert list(workspace.iterdir()) == []


def test_a_masked_secret_is_never_written_back(play, workspace):
    assert "can't see" in play(call("write_file", path="settings.py", content=f"KEY = '{MASK}'")).results[0].text
    assert list(workspace.iterdir()) == []


def test_reading_is_paged_and_says_what_is_wrong(play, workspace):
    (workspace / "lines.txt").write_text("".join(f"{n}\n" for n in range(1, 11)))
    (workspace / "empty").touch()
    (workspace / "binary").write_bytes(b"\0\1")
    (workspace / "wide").write_text("x" * 3_000_000 + "\nnext\n")
    os.mkfifo(workspace / "pipe")
    expected = [
        ({"path": "lines.txt", "offset": 3, "limit": 2}, "3\t3\n4\t4\n[The file goes on. Read again with offset=5.]"),
        ({"path": "lines.txt", "offset": 50}, "only 10 lines"),
        ({"path": "line.txt"}, "Similar names there: lines.txt"),
        ({"path": "."}, "It holds: binary, empty"),
        ({"path": "empty"}, "empty is empty"),
        ({"path": "binary"}, "binary file"),
        ({"path": "wide"}, "with run_bash]\n2\tnext"),
        ({"path": "pipe"}, "not a regular file"),
    ]
    results = play([call("read_file", **input) for input, _ in expected]).results
    assert [text for (_, text), result in zip(expected, results, strict=True) if text not in result.text] == []


def test_a_missed_edit_names_an_invisible_difference(play, workspace):
    (workspace / "a.md").write_text("costs 40\u00a0euros\n")
    assert (
        "U+00A0 NO-BREAK SPACE" in play(call("edit_file", path="a.md", old="40 euros", new="45 euros")).results[0].text
    )


@pytest.mark.parametrize(
    "path", [".", "..", "../project", "app", "app/", "app/..", "/", "", "x" * 300], ids=lambda it: it[:12]
)
def test_a_write_to_no_possible_file_is_an_error_and_checkpoints_go_on_holding_just_the_workspace(
    play, workspace, path
):
    (workspace / "app").mkdir()
    (workspace / "app/a.txt").write_text("a")
    (workspace.parent / "private.txt").write_text("Mine.")
    touch = call("run_bash", command="touch app/new.txt")
    model = play(call("write_file", path="b.txt", content="b"), call("edit_file", path=path, old="a", new="b"), touch)
    assert [(it.is_error, it.changed) for it in model.results[1:]] == [(True, ()), (False, ("app/new.txt",))]
    assert sorted(objects_of(workspace).listing(run_ref(model.result.id))) == ["app/a.txt", "app/new.txt", "b.txt"]


def test_a_write_below_a_file_names_that_file(play, workspace):
    (workspace / "notes").write_text("Kept.")
    [result] = play(call("write_file", path="notes/a/b.txt", content="x")).results
    assert result.text == "notes/a/b.txt can't be made, because notes is a file, not a folder."
    assert (workspace / "notes").read_text() == "Kept."
