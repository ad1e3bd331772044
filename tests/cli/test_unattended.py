"""Waiting for a person, branches, undo and pruning, through the command."""

import json

import pytest
from support.server import use


@pytest.fixture(autouse=True)
def a_model(monkeypatch):
    monkeypatch.setenv("SPRAG_MODEL", "openai:gpt-6.2-sol")


def test_with_no_terminal_the_run_waits_until_it_is_answered(sprag, server, workspace):
    (workspace / "sprag.toml").write_text('[approvals]\nask = ["touch *"]\nallow = ["git push*"]')
    commands = [use("run_bash", command=command) for command in ("touch a", "git push")]
    server.script(*commands, use("ask_user", question="Which port?"), "Done.")
    waiting = sprag("run", "Go.", stdin="y\n")
    assert (waiting.returncode, "command: touch a" in waiting.stderr, "--approve" in waiting.stderr) == (4, True, True)
    assert json.loads(sprag("runs", "--json").stdout)[0]["status"] == "waiting"
    assert "command: git push" in sprag("resume", "last", "--approve").stderr
    assert "Which port?" in sprag("resume", "last", "--deny").stderr
    assert [sprag("resume", "last", answer).returncode for answer in ("--approve", "8443")] == [2, 0]
    assert ((workspace / "a").exists(), "8443" in server.last) == (True, True)


def test_diff_undo_to_a_step_and_redo(sprag, server, workspace):
    server.script(*(use("run_bash", command=f"echo {n} >> log") for n in (1, 2, 3)), "Done.")
    sprag("run", "Count.")
    assert "--redo" in sprag("undo", "last", "--to", "1").stdout
    assert ((workspace / "log").read_text(), sprag("diff", "last").stdout.splitlines()[-1]) == ("1\n", "+1")
    assert json.loads(sprag("undo", "last", "--json").stdout) == {"restored": ["log"], "left": [], "git": []}
    assert "nothing to undo" in sprag("undo", "last").stdout
    assert [sprag("undo", "last", "--redo").returncode for _ in range(3)] == [0, 0, 2]
    assert (workspace / "log").read_text() == "1\n2\n3\n"


def test_a_branch_run_leaves_a_branch_and_nothing_else(tier, sprag, server, repository, git):
    (repository / "AGENTS.md").write_text("An uncommitted rule.")
    (repository / "sprag.toml").write_text('[[hooks]]\nname = "t"\non = "before_stop"\nrun = "ls a.txt"')
    status = git("status", "--porcelain")
    server.script(
        use("write_file", path="a.txt", content="a"), "Done.", use("run_bash", command="echo b > b.txt"), "Done."
    )
    done = sprag("run", "Add a.", "--branch", "try/it")
    assert (done.returncode, "on the branch try/it" in done.stderr, "An uncommitted rule." in server.last) == (
        0,
        True,
        True,
    )
    assert sprag("resume", "last", "Add b.").returncode == 0
    assert git("diff", "--name-only", "main", "try/it").split() == ["a.txt", "b.txt"]
    assert (
        git("status", "--porcelain"),
        git("branch", "--show-current"),
        len(git("worktree", "list").splitlines()),
    ) == (status, "main", 1)
    assert "+++ b/b.txt" in sprag("diff", "last").stdout
    again = sprag("run", "Again.", "--branch", "try/it")
    assert (again.returncode, "already exists" in again.stderr) == (2, True)


def test_pruning_frees_old_runs_and_spares_those_that_wait(sprag, server, workspace):
    (workspace / "kept").write_text("old")
    server.script(
        use("run_bash", command="head -c 3000000 /dev/urandom > big"), use("run_bash", command="rm big"), "Done."
    )
    sprag("run", "Go.", "--id", "old")
    server.script(use("run_bash", command="echo new > kept"), use("ask_user", question="Well?"))
    sprag("run", "Go.", "--id", "waits")
    assert json.loads(sprag("prune", "--json").stdout)["runs"] == []
    assert sprag("prune", "--older-than", "0").returncode == 2
    pruned = json.loads(sprag("prune", "--older-than", "0", "--transcripts", "--yes", "--json").stdout)
    assert (pruned["runs"], pruned["bytes_freed"] > 2_500_000) == (["old"], True)
    assert (sprag("show", "old").returncode, sprag("undo", "waits").returncode, (workspace / "kept").read_text()) == (
        2,
        0,
        "old",
    )


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("mkdir svc; cd svc; git init -q; echo work > f; git add f; git commit -qm Work", "svc/f"),
        ("echo '*_cache/' > .gitignore; mkdir my_cache; echo work > my_cache/f", "my_cache/f"),
    ],
)
def test_a_worktree_that_holds_more_than_its_branch_stays(sprag, server, repository, tmp_path, command, kept):
    server.script(use("run_bash", command=command), "Done.")
    assert "except for" in sprag("run", "Go.", "--branch", "b").stderr
    assert [path.read_text() for path in (tmp_path / "state").glob(f"worktrees/*/{kept}")] == ["work\n"]


def test_the_branch_gets_approved_edits_and_work_done_on_another_branch(sprag, server, repository, git):
    (repository / "AGENTS.md").write_text("Untracked.")
    moving = use("run_bash", command="echo w > w; git switch -qc elsewhere")
    server.script(use("write_file", path="AGENTS.md", content="Approved."), moving, "Done.")
    assert [sprag("run", "Go.", "--branch", "b").returncode, sprag("resume", "last", "--approve").returncode] == [4, 0]
    assert [git("show", f"b:{name}") for name in ("AGENTS.md", "w")] == ["Approved.", "w"]
