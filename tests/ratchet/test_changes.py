import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.other_agents import add_rule
from support.sharing import write


@pytest.fixture
def guarded(repository, commit, git):
    add_rule(repository, "adds = 'print\\('\nfiles = '*.py'", "no-print")
    add_rule(repository, "commit_message = '^fix: '", "message")
    add_rule(repository, "protects = 'deps.txt'\naction = 'ask'", "deps")
    add_rule(repository, "protects = 'gen.txt'\nunless = 'make'", "generated")
    git("add", ".")
    commit("fix: old code", **{"old.py": "print(0)\n"})
    git("commit", "-qm", "fix: rules")
    return repository


def failed(done):
    return [it["subject"] for it in json.loads(done.stdout)["checks"] if it["status"] == "failed"]


def test_a_branch_is_judged_from_where_it_left_its_base_with_annotations(sprag, guarded, commit, git):
    add_rule(guarded, "changes_with = 'CHANGELOG.md'\nfiles = '*.py'", "log")
    git("switch", "-qc", "work")
    commit("Wrong", **{"a,b.py": "x = 1\nprint('%')\n", "deps.txt": "x", "gen.txt": "x"})
    git("switch", "-q", "main")
    commit("Theirs", **{"theirs.py": "print(2)\n"})
    git("switch", "-q", "work")
    assert failed(sprag("check", "--diff", "main", "--json")) == ["log", "message", "no-print"]
    done = sprag("check", "--diff", "main", env={"GITHUB_ACTIONS": "true"})
    assert "::error file=a%2Cb.py,line=2,title=Sprag%3A no-print::a,b.py: print('%25')%0A" in done.stdout
    assert (done.returncode, "::warning file=deps.txt" in done.stdout) == (1, True)
    git("commit", "-q", "--amend", "-m", "fix: right")
    git("mv", "old.py", "moved.py")
    write(guarded, {"a,b.py": "x = 1\n", "CHANGELOG.md": "New.\n"})
    git("worktree", "add", "-q", "--detach", "trees/old", "main")
    done = sprag("check", "--diff", "main")
    assert (done.returncode, "commands ran: generated." in done.stdout) == (0, True)
    assert "no commit" in sprag("check", "--diff", "nowhere").stderr


def test_gits_hooks_judge_what_is_committed_and_are_never_silent(sprag, guarded, git, monkeypatch):
    def commit(*args):
        try:
            return bool(git("commit", *args))
        except subprocess.CalledProcessError as error:
            return error.stderr

    sprag("init", "--git")
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    assert "not on PATH" in commit("--allow-empty", "-m", "fix: x")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    write(guarded, {"a.py": "x = 1\n"}), git("add", "a.py"), write(guarded, {"a.py": "print(1)\n"})
    assert "no-print" in commit("-am", "fix: all")
    assert "message" in commit("-m", "Wrong")
    assert commit("-m", "fix: only what is staged") is True


def test_a_hook_that_exists_is_left_alone(sprag, repository):
    write(repository, {".git/hooks/pre-commit": "#!/bin/sh\n"})
    assert "Add this line to it: sprag check --staged" in sprag("init", "--git").stdout
    assert (repository / ".git/hooks/pre-commit").read_text() == "#!/bin/sh\n"


def test_a_backtest_on_commits_names_its_hits_and_what_it_skipped(sprag, guarded, commit):
    bad = commit("Wrong", **{"a.py": "print(1)\n"})
    commit("fix: fine", **{"b.py": "x = 1\n"})
    found = json.loads(sprag("backtest", "--git", "HEAD~2..", "--json").stdout)
    assert [(hit["rule"], hit["commit"]) for hit in found["hits"]] == [("message", bad[:10]), ("no-print", bad[:10])]
    assert (found["rules"]["no-print"], list(found["skipped"])) == ({"chances": 2, "breaks": 1}, ["generated"])
    assert "no-print: fires on 2 of the 3 commits" in sprag("backtest", "--git").stdout
