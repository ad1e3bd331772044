"""What the user does while a command or hook runs is theirs, and what can't be brought back is not destroyed."""

import os
import re
import time
from pathlib import Path

import pytest
from support import stored_bytes
from support.server import use
from support.sharing import BIG, PAUSE, during_the_pause, meanwhile, notices, read, shell, take_back, write

from sprag import Guard, Hook, SpragError
from sprag.testing import call
from sprag.workspace import undo


def test_undo_and_guards_spare_what_the_user_saves_during_a_command(play, repository, tier):
    write(repository, {"tests/a.py": "old", "AGENTS.md": "old"})
    mine = {"tests/a.py": "mine", "AGENTS.md": "mine", "new/notes.md": "mine", "CLAUDE.md": "mine"}
    with meanwhile(repository, lambda: write(repository, mine)):
        model = play(shell(f"echo x > made; {PAUSE}; echo y > README.md"), guards=[Guard("t", protects="tests/")])
    assert (model.results[0].is_error, take_back(model).restored) == (False, ["README.md", "made"])
    assert read(repository, *mine) == ["mine"] * 4


def test_a_save_over_the_agents_write_stops_the_undo(play, repository, tier):
    with meanwhile(repository, lambda: write(repository, {"README.md": "mine"})):
        model = play(shell(f"echo x > README.md; {PAUSE}"))
    with pytest.raises(SpragError, match=r"also changed outside the run: README\.md"):
        take_back(model)
    assert read(repository, "README.md") == ["mine"]


def test_a_save_before_the_agents_write_is_what_undo_goes_back_to(play, repository, tier):
    with meanwhile(repository, lambda: write(repository, {"README.md": "mine"})):
        model = play(shell(f"{PAUSE}; echo x > README.md"))
    take_back(model)
    assert read(repository, "README.md") == ["mine"]


def test_a_rollback_spares_what_the_user_saves_during_the_hook(play, workspace, tier):
    hook = Hook("slow", "after_edit", f"{PAUSE}; false", rollback=True)
    with meanwhile(workspace, lambda: write(workspace, {"essay.md": "mine"})):
        play(call("write_file", path="a.py", content="x"), hooks=[hook])
    assert read(workspace, "essay.md", "a.py") == ["mine", None]


def test_untracked_a_revert_keeps_a_copy_and_undo_lists_its_files_first(play, workspace, untracked):
    write(workspace, {"tests/a.py": "old"})
    with meanwhile(workspace, lambda: write(workspace, {"tests/a.py": "mine", "notes.md": "mine"})):
        model = play(shell(PAUSE), guards=[Guard("t", protects="tests/")])
    assert Path(re.findall(r"kept as (\S+)\.", notices(model))[0]).read_text() == "mine"

    def refuse(paths):
        raise SpragError(" ".join(paths))

    with pytest.raises(SpragError, match=r"^notes\.md$"):
        take_back(model, review=refuse)
    assert read(workspace, "notes.md") == ["mine"]


DESTROYING = ["cp README.md big.csv", ": > big.csv", "gzip big.csv", "mv big.csv moved.csv", "echo x >> big.csv"]


@pytest.mark.parametrize(
    "command", [*DESTROYING, "python3 -c \"open('big' + '.csv', 'w')\"", "mkdir d; mv *.csv d; rm -r d"]
)
def test_a_large_file_is_copied_just_before_it_changes(play, repository, tier, command):
    (repository / "big.csv").write_bytes(BIG)
    model = play(shell(command))
    after = sorted(os.listdir(repository))
    assert take_back(model).left == []
    assert (sorted(os.listdir(repository)), (repository / "big.csv").read_bytes() == BIG) == (
        [".git", "README.md", "big.csv"],
        True,
    )
    assert (take_back(model, undo.redo).left, sorted(os.listdir(repository))) == ([], after)


@pytest.mark.parametrize("command", [*DESTROYING, "find . -size +1M -delete", "echo > .git/index"])
def test_untracked_what_may_destroy_something_needs_approval(play, repository, untracked, command):
    (repository / "big.csv").write_bytes(BIG)
    results = play(shell("head -1 big.csv; ls -l .git"), shell(command), person=lambda asked: False).results
    assert [result.denied for result in results] == [False, True]


def test_untracked_undo_leaves_what_may_be_the_last_copy(play, workspace, untracked):
    (workspace / "big.csv").write_bytes(BIG)
    model = play(shell("gzip big.csv"), shell("touch other"), person=lambda asked: True)
    assert (take_back(model).left, os.listdir(workspace)) == (["big.csv", "big.csv.gz"], ["big.csv.gz"])


def test_a_file_too_large_to_copy_takes_approval_which_a_repeated_call_asks_for(play, workspace, tier):
    with (workspace / "disk.img").open("wb") as file:
        file.truncate(2_000_000_000)
    asked, step = [], shell("truncate -s 1 disk.img")
    first, second = play(step, step, person=lambda question: asked.append(question.text) or True).results
    assert (first.is_error, second.is_error, asked) == (True, False, ["checkpoints can hold no copy of disk.img"])
    assert (workspace / "disk.img").stat().st_size == 1


@pytest.mark.parametrize(
    "command",
    [
        "find . -type f -name '*.pack' -delete",
        "for f in $(find . -name index -o -name HEAD -o -name packed-refs); do echo x > $f; done",
        "python3 -c \"import shutil; shutil.rmtree('.g' + 'it')\"",
        "echo 'git branch -D other; git reflog expire --expire=now --all' > s; sh s; rm s",
    ],
)
def test_no_command_wrecks_git_unasked(bash, repository, git, tier, command):
    git("branch", "other")
    git("gc", "-q")
    result = bash(command)
    assert (bool(result.needs_approval), git("log", "--format=%s", "other"), git("status", "-s")) == (True, "Start", "")


def test_a_guard_protects_a_dependency_folder_and_a_large_file(play, workspace, tier):
    write(workspace, {"node_modules/a/node_modules/b/index.js": "old"})
    (workspace / "app.db").write_bytes(BIG)
    play(
        shell("find . -name index.js | xargs sed -i s/old/new/; : > app.db"),
        guards=[Guard("p", protects=["node_modules/", "*.db"])],
    )
    assert (read(workspace, "node_modules/a/node_modules/b/index.js"), (workspace / "app.db").stat().st_size) == (
        ["old"],
        len(BIG),
    )


def test_a_file_that_changes_a_little_is_not_stored_whole_each_step(play, workspace, tmp_path):
    (workspace / "dev.db").write_bytes(os.urandom(9_000_000))
    play(*(shell(f"printf {n} >> dev.db") for n in range(8)))
    assert len(stored_bytes(tmp_path)) < 4 * 9_000_000


def test_a_huge_ignored_folder_bars_nothing_and_its_secrets_stay_hidden(bash, repository, monkeypatch):
    monkeypatch.setattr("sprag.workspace.survey._MOST_IGNORED_FOLDERS", 5)
    write(repository, {".gitignore": "data/", "data/.env": "A=hidden"} | {f"data/{n}/{n}/x": "" for n in range(40)})
    assert "hidden\n" not in bash("cat data/.env").output + "\n"


@pytest.mark.parametrize(
    "command",
    [
        "(echo legacy; {}) >> README.md",
        "echo legacy >> README.md; {}",
        "echo legacy >> README.md; {}; echo more >> README.md",
    ],
)
def test_an_editors_save_amid_the_agents_writes_survives_a_guard_and_undo(play, repository, tier, command):
    def save():
        write(repository, {"draft": read(repository, "README.md")[0] + "mine\n"})
        (repository / "draft").replace(repository / "README.md")

    with meanwhile(repository, save):
        model = play(shell(command.format(PAUSE)), guards=[Guard("no-legacy", adds="legacy")])
    with pytest.raises(SpragError, match="also changed outside the run"):
        take_back(model)
    assert "mine" in read(repository, "README.md")[0]


def test_after_a_kill_a_file_that_the_command_had_open_can_become_the_users(sprag, server, workspace, tier):
    server.script(use("run_bash", command=f"echo x > done.md; (echo x; {PAUSE}) > report.md"))
    process = sprag("run", "Go.", "--model", "openai:m", wait=False)
    during_the_pause(workspace, lambda: (process.kill(), process.communicate()))
    time.sleep(1)
    write(workspace, {"report.md": "mine"})
    sprag("undo", "last")
    assert read(workspace, "done.md", "report.md") == [None, "mine"]


def test_a_large_old_file_in_an_ignored_build_folder_is_copied_too(play, repository, tier):
    write(repository, {".gitignore": "build/", "build/a.o": ""})
    (repository / "build/model.bin").write_bytes(BIG)
    take_back(play(shell("rm -rf build")))
    assert (repository / "build/model.bin").stat().st_size == len(BIG)
