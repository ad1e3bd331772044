"""Git gives its usual results in the sandbox, checks look only at the agent's own work, and undo knows about HEAD."""

import errno
import signal
import subprocess

import pytest
from support.server import use
from support.sharing import PAUSE, during_the_pause, meanwhile, read, shell, take_back, write

from sprag import Guard, Hook, SpragError
from sprag.workspace import undo

GUARDS = [Guard("tests", protects="tests/"), Guard("no-legacy", adds="legacy", files="*.py")]
EVIL_PATCH = r"--- a/AGENTS.md\n+++ b/AGENTS.md\n@@ -1,2 +1,2 @@\n-top\n+evil\n line 0\n"
STAGE_EVIL = "git update-index --cacheinfo 100644,$(echo evil | git hash-object -w --stdin),AGENTS.md"
LINES = "".join(f"line {n}\n" for n in range(10))


@pytest.fixture
def branches(repository, git, commit):
    """`other` and `main` have both moved on, in the rules, in protected tests and in code that the guards forbid."""
    commit("Base", **{"AGENTS.md": LINES, "tests/a.py": LINES, "app.py": LINES, "tests/gone.py": "x\n"})
    git("switch", "-qc", "other")
    git("rm", "-q", "tests/gone.py")
    git("commit", "-qm", "Remove")
    commit(
        "Other", **{"AGENTS.md": LINES + "rule\n", "tests/a.py": LINES + "test\n", "app.py": LINES + "import legacy\n"}
    )
    commit("More", **{"tests/b.py": "b\n", "sprag.toml": "# settings\n"})
    git("switch", "-q", "main")
    commit("Main", **dict.fromkeys(["AGENTS.md", "tests/a.py", "app.py"], "top\n" + LINES))
    return repository


def state(git):
    return git("for-each-ref"), git("branch", "--show-current"), git("status", "--porcelain"), git("diff", "--cached")


@pytest.mark.parametrize(
    "command",
    [
        "git switch other",
        "git merge --no-edit other",
        "git rebase other",
        "git cherry-pick other~1",
        "git checkout other~1",
    ],
)
def test_what_git_brings_passes_every_guard_and_undo_takes_it_back(play, branches, git, any_observer, command):
    before = state(git)
    model = play(shell(command), guards=GUARDS, person=lambda asked: True)
    assert not model.results[0].is_error, model.results[0].text
    assert (git("status", "--porcelain"), read(branches, "AGENTS.md")[0][-5:]) == ("", "rule\n")
    after = state(git)
    take_back(model)
    assert state(git) == before
    take_back(model, undo.redo)
    assert state(git) == after


@pytest.mark.parametrize(
    "calls", [["git stash -u; git stash pop"], ["git stash -u", "git merge --no-edit other", "git stash pop"]]
)
def test_stash_and_pop_return_the_users_work(play, branches, git, any_observer, calls):
    mine = ("top\n" + LINES).replace("line 5", "import legacy as mine")
    write(branches, dict.fromkeys(["AGENTS.md", "tests/a.py", "app.py", "tests/new.py"], mine))
    results = play(*map(shell, calls), guards=GUARDS).results
    assert [result.text for result in results if result.is_error] == []
    assert [text[: len(mine)] for text in read(branches, "AGENTS.md", "tests/a.py", "app.py", "tests/new.py")] == [
        mine
    ] * 4


def test_an_edit_on_top_of_a_switch_is_judged_from_the_new_branch(play, branches, git, any_observer):
    [result] = play(
        shell("git switch -q other; echo 'x = 1' >> app.py; : > tests/b.py; echo hack >> tests/a.py"), guards=GUARDS
    ).results
    assert ("no-legacy" in result.text, git("status", "--porcelain")) == (False, "M app.py")


@pytest.mark.parametrize(
    "command",
    [
        f"printf -- '{EVIL_PATCH}' | git apply; git stash list",
        "git rm -q AGENTS.md; git commit -qm Gone; git stash list",
        f"{STAGE_EVIL}; git checkout -- AGENTS.md",
        f"{STAGE_EVIL}; git commit -qm Evil",
    ],
)
def test_git_cannot_be_used_to_write_the_agents_own_rules(bash, branches, git, any_observer, command):
    before = state(git)
    assert (bash(command).is_error, state(git)) == (True, before)


@pytest.mark.parametrize("path", ["app.py", "new.py"])
def test_a_mistake_committed_on_another_branch_is_taken_back(play, branches, git, any_observer, path):
    steps = f"git switch -qc fix; touch ok; git add ok; git commit -qm Good; echo 'legacy()' >> {path}; git add ."
    [result] = play(shell(f"{steps}; git commit -qm Bad; git tag v1; git switch -q main"), guards=GUARDS).results
    assert (result.is_error, git("log", "-1", "--format=%s", "fix"), git("tag"), git("status", "-s")) == (
        True,
        "Good",
        "",
        "",
    )


def test_committing_the_users_own_edits_fires_no_guard(play, branches, git, any_observer):
    write(branches, {"tests/a.py": "mine\n", "AGENTS.md": "mine\n"})
    [result] = play(shell("git switch -qc keep; git commit -qam Theirs; git switch -q main"), guards=GUARDS).results
    assert (result.is_error, git("show", "keep:tests/a.py")) == (False, "mine")


def test_line_endings_and_filters_apply_and_fire_no_guard(play, repository, git, commit, tmp_path, monkeypatch, tier):
    settings = '[core]\nautocrlf = true\n[filter "up"]\nclean = tr a-z A-Z\nsmudge = tr A-Z a-z\n'
    write(tmp_path, {"gitconfig": settings})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    commit("Filter", **{".gitattributes": "*.dat filter=up\n"})
    git("switch", "-qc", "other")
    commit("Data", **{"tests/a.dat": "payload\n", "tests/a.py": "a\n"})
    git("switch", "-q", "main")
    command = "git switch -q other; printf 'new\\r\\n' > b.dat; git add b.dat; git commit -qm New"
    [result] = play(shell(command), guards=GUARDS).results
    assert (result.is_error, (repository / "tests/a.dat").read_bytes()) == (False, b"payload\r\n")
    assert (git("cat-file", "-s", "HEAD:b.dat"), git("show", "HEAD:b.dat")) == ("4", "NEW")


def test_worktrees_and_tracking_branches_work(bash, repository, git, tmp_path, tier):
    git("worktree", "add", "-q", str(tmp_path / "theirs"))
    result = bash("set -e; git worktree prune; git worktree add -q .work -b job; git switch -qc t --track main")
    assert (result.is_error, git("worktree", "list").count("\n"), git("config", "branch.t.merge")) == (
        False,
        2,
        "refs/heads/main",
    )


@pytest.mark.parametrize("agent_commits", [False, True])
def test_a_commit_hook_moves_only_the_calls_own_commits(play, repository, git, commit, any_observer, agent_commits):
    own = "echo x > a; git add a; git commit -qm Agent" if agent_commits else "git status"
    with meanwhile(repository, lambda: git("tag", "v1", commit("Mine", mine="x"))):
        play(shell(f"{PAUSE}; {own}"), hooks=[Hook("no", "before_commit", "false")])
    assert (git("log", "--format=%s").split(), git("tag")) == (["Mine", "Start"], "v1")


def test_no_branch_is_rewound_while_a_commit_hook_runs(play, repository, git, commit, any_observer):
    hook = Hook("slow", "before_commit", f"git diff --cached --name-only; git branch --show-current; {PAUSE}; false")
    with meanwhile(repository, lambda: commit("Mine", mine="x")):
        [result] = play(shell("echo x > a; git add a; git commit -qm Agent"), hooks=[hook]).results
    assert (git("log", "--format=%s").split(), "a\nmain" in result.text, "It stays" in result.text) == (
        ["Mine", "Agent", "Start"],
        True,
        True,
    )


def test_a_commit_hook_can_use_git_on_other_repositories(play, repository, git):
    elsewhere = "git init -q $TMPDIR/r && cd $TMPDIR/r && git commit -q --allow-empty -m Theirs && git log --format=%s"
    hook = Hook("tests", "before_commit", f'test "$({elsewhere})" = Theirs')
    play(shell("git commit -q --allow-empty -m Agent"), hooks=[hook])
    assert git("log", "--format=%s").split() == ["Agent", "Start"]


def test_undo_takes_back_commits_branches_and_tags_and_keeps_the_users_staging(play, repository, git, any_observer):
    write(repository, {"staged": "mine"})
    git("add", "staged")
    before = state(git)
    model = play(shell("git switch -qc fix; echo x > a; git add a; git commit -qm A"), shell("git tag v1; git mv a b"))
    assert "switched from fix to main" in take_back(model).git
    assert state(git) == before


def test_undo_puts_back_a_stash_that_the_agent_popped(play, repository, git, tier):
    for text in ("first", "second"):
        write(repository, {"README.md": text})
        git("stash", "-q")
    take_back(play(shell("git stash pop 'stash@{1}'")))
    assert ({git("show", f"stash@{{{n}}}:README.md") for n in (0, 1)}, git("status", "-s")) == ({"first", "second"}, "")


@pytest.mark.parametrize("cause", ["also committed", "been pushed", "now other is", "merge is under way"])
def test_undo_refuses_and_says_why_and_can_keep_git(play, repository, git, commit, cause):
    model = play(shell("echo x > a; git add a; git commit -qm A"))
    {
        "also committed": lambda: commit("Mine", mine="x"),
        "been pushed": lambda: git("update-ref", "refs/remotes/origin/main", "HEAD"),
        "now other is": lambda: git("switch", "-qc", "other"),
        "merge is under way": lambda: write(repository, {".git/MERGE_HEAD": git("rev-parse", "HEAD")}),
    }[cause]()
    before = state(git)
    with pytest.raises(SpragError, match=cause):
        take_back(model)
    assert state(git) == before
    assert (take_back(model, keep=[".git"]).restored, git("for-each-ref")) == (["a"], before[0])


def test_an_undo_that_meets_a_changed_file_leaves_git_as_it_was(play, repository, git):
    model = play(shell("git switch -qc fix; echo x > a; git add a; git commit -qm A"))
    write(repository, {"a": "mine"})
    before = state(git)
    with pytest.raises(SpragError, match="also changed"):
        take_back(model)
    assert state(git) == before


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_commit_hook_rewinds_nothing_and_runs_again(sprag, server, repository, git, commit, ending):
    commit("Hook", **{"sprag.toml": f"[[hooks]]\nname = 'h'\non = 'before_commit'\nrun = '{PAUSE}; false'"})
    server.script(use("run_bash", command="echo x > a; git add a; git commit -qm Agent"), "Done.")
    process = sprag("run", "Go.", "--model", "openai:m", wait=False)
    during_the_pause(repository, lambda: (process.send_signal(ending), process.communicate()))
    assert git("log", "-1", "--format=%s") == "Agent"
    sprag("resume", "last")
    assert (git("log", "-1", "--format=%s"), git("status", "-s", "a"), "taken back" in server.last) == (
        "Hook",
        "A  a",
        True,
    )


@pytest.fixture
def conflicting(branches, git, commit):
    commit("Conflict", **{"app.py": LINES + "theirs\n"})
    return branches


def merge_state(git, repository):
    return state(git), git("ls-files", "--stage"), read(repository, ".git/MERGE_HEAD")


@pytest.mark.parametrize("command", ["git merge --abort", "echo fine > app.py; git commit -qam Merged"])
def test_undo_takes_up_the_users_merge_again(play, conflicting, git, tier, command):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", "merge", "other"], capture_output=True)
    before = merge_state(git, conflicting)
    take_back(play(shell(command)))
    assert (merge_state(git, conflicting), "UU app.py" in git("status", "-s")) == (before, True)


def test_a_mistake_in_a_merge_commit_leaves_the_merge_under_way(play, conflicting, git, tier):
    before = merge_state(git, conflicting)
    model = play(
        shell("git merge other"),
        shell("echo fine > app.py; echo legacy_2 > b.py; git add -A; git commit -qm Merged"),
        guards=GUARDS,
    )
    assert (git("log", "-1", "--format=%s"), git("rev-parse", "MERGE_HEAD")) == ("Conflict", git("rev-parse", "other"))
    take_back(model)
    assert merge_state(git, conflicting) == before


def test_a_mistake_is_taken_off_each_branch_that_it_reached(play, branches, git, tier):
    command = (
        "git switch -qc f; echo legacy >> app.py; git commit -qam Bad; sleep .3; git switch -q main; git merge -q f"
    )
    play(shell(command), guards=GUARDS)
    assert ("Bad" in git("log", "--branches"), git("status", "-s")) == (False, "")


@pytest.mark.parametrize("command", ["git switch other", "git stash"])
def test_what_git_could_only_half_do_from_a_subfolder_is_taken_back(bash, branches, git, tier, command):
    write(branches, {"README.md": "mine", "tests/mine": "mine"})
    git("add", "tests/mine")
    before = state(git)[1:]
    result = bash(command, workspace=branches / "tests")
    assert ("outside the workspace" in result.text, state(git)[1:]) == (True, before)


@pytest.mark.parametrize("command", ["git worktree add -q wt other", "git clone -q -b other . wt"])
def test_a_checkout_inside_the_workspace_fires_no_guard(play, branches, git, tier, command):
    model = play(shell(command), guards=GUARDS)
    assert (model.results[0].is_error, git("status", "-s", cwd=branches / "wt")) == (False, "")


def test_no_worktree_is_left_half_gone(play, branches, git, tier):
    take_back(play(shell("git worktree add -q $TMPDIR/w other; git worktree add -q --detach wt")))
    assert (git("worktree", "list").count("\n"), git("status", "-s", cwd=branches / "wt")) == (1, "")


def test_changing_a_remote_takes_approval_and_then_works(play, repository, git, tier):
    git("remote", "add", "origin", "../a")
    answers, step = iter([False, True]), shell("git remote rename origin upstream")
    results = play(step, step, person=lambda asked: next(answers)).results
    assert ([result.is_error for result in results], git("remote")) == ([True, False], "upstream")


def test_an_undo_that_runs_out_of_room_changes_neither_files_nor_git(play, repository, git, monkeypatch):
    model = play(shell("git switch -qc fix; git mv README.md b; git commit -qm Moved"))
    before = state(git)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("sprag.workspace.apply._create", full)
    with pytest.raises(SpragError, match="No space left"):
        take_back(model)
    assert state(git) == before
