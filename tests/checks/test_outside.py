"""`outside=true`: the user's own rights, for one approval."""

import os

import pytest
from support import KEY, stored_bytes
from support.server import use
from support.sharing import notices, read, shell, take_back, write
from support.web import User

from sprag import Agent, Guard, Sandbox
from sprag.core.events import Answered
from sprag.testing import ScriptedModel, call

ALWAYS = Answered(approved=True, scope="always")


def outside(command):
    return call("run_bash", command=command, outside=True)


@pytest.fixture
def gh(home, monkeypatch):
    write(home, {"bin/gh": "#!/bin/sh\ncat ~/token", "token": "logged in"})
    (home / "bin/gh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")


def test_it_has_the_users_files_and_variables_but_not_the_models_key(tier, gh, play, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("GH_TOKEN", "a1b2c3d4e5f6g7h8i9")
    step = outside('gh; echo " $GH_TOKEN ${#GH_TOKEN} ${#ANTHROPIC_API_KEY}"')
    assert play(step, person=User()).results[0].output == "logged in [secret hidden by Sprag] 18 0"
    assert (play(step, person=User(False)).results[0].denied, b"a1b2c3" in stored_bytes(tmp_path)) == (True, False)


@pytest.mark.parametrize("options", [{"without": ["approvals"]}, {"sandbox": Sandbox(outside=False)}])
def test_it_never_runs_where_nobody_can_or_may_approve(play, workspace, options):
    assert play(outside("touch made"), person=User(), **options).results[0].is_error
    assert not (workspace / "made").exists()


def test_its_changes_are_guarded_and_undone(play, workspace):
    model = play(outside("echo TODO > a; echo fine > b"), person=User(), guards=[Guard("no-todo", adds="TODO")])
    assert read(workspace, "a", "b") == [None, "fine\n"]
    take_back(model)
    assert read(workspace, "b") == [None]


@pytest.mark.parametrize("step", [outside("git push -u origin main"), shell("git push -u origin main 2>&1 | tail -3")])
def test_a_push_takes_one_approval_which_names_its_hook(tier, play, repository, git, tmp_path, step):
    git("init", "-q", "--bare", str(tmp_path / "remote"))
    git("remote", "add", "origin", str(tmp_path / "remote"))
    for name in ("pre-push", "pre-commit"):
        write(repository, {f".git/hooks/{name}": "#!/bin/sh\ntrue"})
        (repository / ".git/hooks" / name).chmod(0o755)
    play(step, person=(user := User()))
    [asked] = user.asked
    assert (asked.input["command"], asked.text.endswith("may also start the git hook pre-push")) == (
        step.input["command"],
        True,
    )
    assert (git("rev-parse", "main", cwd=tmp_path / "remote"), git("status", "-sb")) == (
        git("rev-parse", "HEAD"),
        "## main...origin/main",
    )


@pytest.mark.parametrize(
    ("later", "is_asked"),
    [
        ("gh pr view 7 --json title", False),
        ("gh pr view 'a b'", False),
        ("gh pr view 7 --web", True),
        ("gh pr close 7", True),
        ("gh pr view 7; id", True),
        ("gh pr view $(id)", True),
        ("gh pr view 7 > a", True),
        ("gh pr view 7 &", True),
        ("GH_HOST=x gh pr view 7", True),
        ("./gh pr view 7", True),
    ],
)
def test_always_covers_the_same_verbs_with_no_other_options(gh, play, later, is_asked):
    play(outside("gh pr view 12 --json body"), person=User(ALWAYS))
    [result] = play(outside(later), person=(user := User(False))).results
    assert (bool(user.asked), "logged in" in result.text) == (is_asked, not is_asked)


@pytest.mark.parametrize(
    "command", ["gh pr merge 1", "git push", "gh a && gh b", "sh deploy.sh", "make deploy", "npm run x", "cat *"]
)
def test_what_is_irreversible_compound_or_the_agents_to_change_is_never_remembered(gh, play, workspace, command):
    write(workspace, {"deploy.sh": "true", "Makefile": "deploy:"})
    assert "allowed this once" in notices(play(outside(command), person=User(ALWAYS)))
    assert play(outside(command), person=User(False)).results[0].denied


def test_a_remembered_command_is_asked_for_again_if_the_workspace_supplies_its_program(
    gh, play, workspace, monkeypatch
):
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    play(outside("gh pr list"), person=User(ALWAYS))
    play(shell("mkdir bin; ln -s /bin/sh bin/gh"), outside("gh pr list"), person=(user := User(False)))
    assert "the workspace's own gh" in user.asked[0].text


def test_always_from_the_command_line(gh, sprag, server):
    server.script(
        use("run_bash", command="gh pr list", outside=True),
        "Done.",
        use("run_bash", command="gh pr list", outside=True),
        "Done.",
    )
    codes = [
        sprag(*args).returncode
        for args in (
            ("run", "Go."),
            ("resume", "last", "--always"),
            ("resume", "last", "--approve", "--always"),
            ("run", "Again."),
        )
    ]
    assert (codes, "logged in" in server.last) == ([4, 2, 0, 0], True)


def test_a_plan_cannot_leave_the_sandbox(workspace):
    model = ScriptedModel(outside("touch made"), "A plan.")
    Agent(model, workspace=workspace, person=User()).run_sync("Go.", plan=True)
    assert (model.results[0].is_error, (workspace / "made").exists()) == (True, False)


def test_always_for_an_open_ended_verb_covers_only_that_command(play):
    play(outside("git config user.name"), person=User(ALWAYS))
    results = play(outside("git config user.name"), outside("git config core.pager evil"), person=User(False)).results
    assert [result.denied for result in results] == [False, True]


def test_the_users_logins_are_masked_in_what_it_prints(play, home):
    write(home, {".npmrc": "//h/:_authToken=first-login-1", ".netrc": "machine h login a password second-login-2"})
    assert "-login-" not in play(outside("cat ~/.npmrc ~/.netrc"), person=User()).results[0].text
