"""Commands, in each sandbox tier."""

import os
import shutil
import sys

import pytest
from support import processes_with, unique_seconds

from sprag.testing import call

pytestmark = pytest.mark.usefixtures("tier")


@pytest.mark.parametrize("start", ["sleep {} &", "setsid sleep {} &", "(setsid nohup sleep {} >/dev/null 2>&1 &);"])
def test_a_command_returns_when_its_shell_exits_and_leaves_nothing_running(bash, start):
    seconds = unique_seconds()
    assert bash(f"{start.format(seconds)} sleep 0.1; echo ok").text == "ok\n[exit code 0]"
    assert processes_with(seconds) == []


def test_a_command_that_waits_for_input_gets_none(bash):
    assert bash("cat; read line; python -c 'input()'").text.count("EOFError") == 1


def test_a_timeout_ends_the_whole_tree_and_keeps_the_output(bash):
    seconds = unique_seconds()
    result = bash(f"echo started; bash -c 'trap \"\" TERM; setsid sleep {seconds}; true'", timeout=3)
    assert (result.is_error, result.text) == (
        True,
        "started\nThe command timed out after 3 s and was ended.",
    )
    assert processes_with(seconds) == []


@pytest.mark.parametrize("flood", ["yes", "head -c 1000000 /dev/urandom; echo last"])
def test_output_is_bounded_with_head_and_tail_kept(bash, flood):
    text = bash(f"echo first; {flood}").text
    assert (text.startswith("first\n"), len(text) < 51_000, "\0" in text) == (True, True, False)
    assert ("printing over" if flood == "yes" else "last\n[exit code 0]") in text


def test_every_command_says_how_it_ended(play):
    commands = ["true", "echo no >&2; exit 3", "yes | head -1", "echo a\0b", f": {'x' * 300_000}; echo long"]
    assert [result.text for result in play([call("run_bash", command=command) for command in commands]).results] == [
        "(The command printed nothing.)\n[exit code 0]",
        "no\n[exit code 3]",
        "y\n[exit code 0]",
        "The command holds a NUL character, which no shell can take.",
        "long\n[exit code 0]",
    ]


ORDINARY = {
    "venv": "python -m venv $TMPDIR/v --without-pip && $TMPDIR/v/bin/python -c pass",
    "uv": "uv venv -q --offline $TMPDIR/v && touch $(uv cache dir)/x",
    "npm": "npm cache verify",
    "cargo": "cd $TMPDIR && cargo new -q --vcs none app && cd app && cargo check -q --offline",
    "mktemp": "echo x > $(mktemp) && cat <<EOF > /dev/stderr\nhere\nEOF",
    "multiprocessing": "python -c 'import multiprocessing as m; m.Pool(2).map(abs, [1])'",
    "unix socket": "cd $TMPDIR; python -c \"from socket import *; s = socket(AF_UNIX); s.bind('s'); s.listen(); \"\\\n"
    "\"socket(AF_UNIX).connect('s')\"",
    "rename": "mkdir a b; touch a/f; python -c \"import os; os.rename('a/f', 'b/f')\" && rm -r a b",
    "terminal": "python -c 'import pty; pty.spawn([\"true\"])'",
    "import": "echo > m.py && python -c 'import m' && rm m.py",
}


@pytest.mark.parametrize("work", ORDINARY)
def test_ordinary_work_works_and_leaves_no_litter(bash, workspace, tmp_path, work):
    if work in ("uv", "npm", "cargo") and not shutil.which(work, path=f"{sys.prefix}/bin:{os.environ['PATH']}"):
        pytest.skip(f"{work} is not installed")
    result = bash(ORDINARY[work])
    assert not result.is_error, result.text
    assert list(workspace.iterdir()) == list((tmp_path / "state" / "scratch").iterdir()) == []


@pytest.mark.parametrize("where", ["repository", "worktree", "subfolder", "new"])
def test_git_commit_works_and_never_takes_a_secret_file(bash, repository, git, tmp_path, where):
    folder = {"repository": repository, "subfolder": repository / "sub"}.get(where, tmp_path / where)
    git("worktree", "add", "-q", str(folder)) if where == "worktree" else folder.mkdir(exist_ok=True)
    (folder / ".env").write_text("A_KEY=0123456789")
    result = bash(
        f"{'git init -q;' * (where == 'new')} echo a > a.txt; git add -A . && git commit -qm Added", workspace=folder
    )
    assert result.text == "(The command printed nothing.)\n[exit code 0]\nCreated a.txt."
    assert git("show", "--format=%s", "--name-only", "--relative", cwd=folder).split() == ["Added", "a.txt"]


def test_a_loopback_server_works_or_the_denial_names_the_cure(bash, tier):
    result = bash(
        "python -c \"import socket as s; x = s.create_server(('127.0.0.1', 0)); s.create_connection(x.getsockname())\""
    )
    assert "Installing bubblewrap cures that" in result.text if tier == "landlock" else not result.is_error
