"""Commands share a sandbox that is kept, and each must be confined as if its own were new."""

import shutil
import time

import pytest

from sprag import Results
from sprag.testing import call

pytestmark = pytest.mark.parametrize("tier", ["bubblewrap"], indirect=True)
WHICH = "readlink /proc/self/ns/pid"


def run(command):
    return call("run_bash", command=command)


def said(model):
    return [it.answers[0][1].text for it in model.result.messages if isinstance(it, Results)]


def test_a_command_leaves_the_next_no_process_variable_or_folder(play, tier, workspace):
    (workspace / "src").mkdir()
    leaves = f"setsid nohup sleep 777 >/dev/null 2>&1 & export LEFT=1; cd src; umask 777; {WHICH}"
    looks = f"{WHICH}; echo left=$LEFT $(basename $PWD) $(cat /proc/*/comm | grep -c sleep); umask"
    first, second = said(play(run(leaves), run(looks)))
    assert second.splitlines()[:2] == [first.splitlines()[0], "left= project 0"]
    assert "0777" not in second


def test_a_command_can_neither_end_nor_look_into_the_first_process(play, tier):
    attack = f"{WHICH}; kill -9 1; kill -STOP 1; kill -INT 1; readlink /proc/1/fd/0 || echo closed"
    first, second = said(play(run(attack), run(WHICH)))
    assert first.split()[:2] == [second.split()[0], "closed"]


def test_a_secret_that_an_editor_saves_by_renaming_stays_hidden(play, tier, workspace):
    (workspace / ".env").write_text("MODE=first\n")

    def save_then_read(request):
        (workspace / "new").write_text("MODE=second\n")
        (workspace / "new").replace(workspace / ".env")
        return run("cat .env")

    assert ["MODE" in text for text in said(play(run("cat .env"), save_then_read))] == [False, False]


def test_a_protected_folder_that_appears_later_is_read_only(play, tier, workspace):
    def make_then_write(request):
        (workspace / ".claude").mkdir()
        return run("touch .claude/settings.json")

    play(run("true"), make_then_write)
    assert list((workspace / ".claude").iterdir()) == []


def test_a_protected_folder_that_is_made_anew_is_mounted_again(play, tier, repository):
    def replace_then_look(request):
        shutil.rmtree(repository / ".git/hooks")
        time.sleep(0.1)
        (repository / ".git/hooks").mkdir()
        return run("grep -c .git/hooks /proc/self/mountinfo")

    assert said(play(run("true"), replace_then_look))[1].split()[0] == "1"
