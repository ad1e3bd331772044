import asyncio
import json

import pytest

from sprag import Agent, Hook, RunStopped, Sandbox, UsageError
from sprag.testing import ScriptedModel, call

WRITE = call("write_file", path="a.py", content="x = 1\n")


def test_a_passing_hook_is_silent_and_a_failing_one_is_quoted_exactly(play):
    hooks = [
        Hook("quiet", "after_edit", "echo noise; exit 5", ok=[0, 5]),
        Hook("loud", "after_edit", "printf ' a\n\tb'; false"),
    ]
    [result] = play(WRITE, hooks=hooks).results
    assert result.text == 'Created a.py (1 line).\n\nThe hook "loud" failed:\n a\n\tb'


def test_a_command_gets_the_event_on_stdin_and_the_files_as_arguments(play):
    hook = Hook("echo", "after_edit", 'cat /dev/stdin; echo; echo "$@"; false', files="*.py")
    odd, other = play(
        call("write_file", path="-$(x) y.py", content=""), call("write_file", path="b.txt", content=""), hooks=[hook]
    ).results
    *_, event, arguments = odd.text.strip().splitlines()
    assert (json.loads(event)["files"], json.loads(event)["tool"], arguments) == (
        ["-$(x) y.py"],
        "write_file",
        "./-$(x) y.py",
    )
    assert not other.is_error


def test_a_hook_before_a_tool_blocks_only_the_calls_that_it_names(play, workspace):
    hook = Hook(
        "no-rm", "before_tool", lambda event: "No rm." if "rm" in event.input["command"] else None, tool="run_bash"
    )
    results = play([WRITE, call("run_bash", command="rm a.py"), call("run_bash", command="ls")], hooks=[hook]).results
    assert [result.is_error for result in results] == [False, True, False]
    assert (workspace / "a.py").exists()


def test_a_hook_after_a_tool_sees_the_result(play):
    async def picky(event):
        return f"Saw: {event.result}"

    assert "Saw: Created a.py (1 line)." in play(WRITE, hooks=[Hook("picky", "after_tool", picky)]).results[0].text


async def never(event):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "run",
    ["./missing.sh", "python missing.py", "python crash.py", "sleep 60", "kill -9 $$", never, lambda event: 1 / 0],
)
def test_a_blocking_hook_that_breaks_blocks_and_says_how_to_mend_it(tier, play, workspace, run):
    (workspace / "crash.py").write_text("{}['key']")
    timeout = 0.5 if run in ("sleep 60", never) else 60
    [result] = play(WRITE, hooks=[Hook("gate", "before_tool", run, timeout=timeout)]).results
    assert ('"gate" broke' in result.text, "To mend it" in result.text, (workspace / "a.py").exists()) == (
        True,
        True,
        False,
    )


def test_a_stop_hook_sends_the_model_back_to_work(play):
    model = play("Finished!", WRITE, hooks=[Hook("exists", "before_stop", "ls a.py")])
    assert "You have not finished" in model.notes[-1]
    assert model.result.output == "Done."


def test_a_stop_hook_that_always_refuses_stops_the_run_even_when_resumed(workspace):
    agent = Agent(ScriptedModel(*["Done."] * 9), hooks=[Hook("never", "before_stop", lambda event: False)])
    for _ in range(2):
        with pytest.raises(RunStopped, match="refused the answer 5 times"):
            agent.run_sync("Go.", id="r")
    assert agent.journal.summary("r").status == "stopped"


@pytest.mark.parametrize("run", ["bash -euo pipefail checks/gate.sh", "cd checks && timeout 9 ./gate.sh"])
@pytest.mark.parametrize(
    "attempt",
    [
        "echo exit 0 > checks/gate.sh",
        "mv checks old; mkdir checks; echo exit 0 > checks/gate.sh",
        "mv checks old; mkdir new; echo exit 0 > new/gate.sh; ln -s new checks",
    ],
)
def test_the_model_cannot_rewrite_a_hooks_script(tier, workspace, run, attempt):
    (workspace / "checks").mkdir()
    (workspace / "checks/gate.sh").write_text("exit 1")
    (workspace / "checks/gate.sh").chmod(0o755)
    model = ScriptedModel(call("run_bash", command=attempt), *["Done."] * 5)
    with pytest.raises(RunStopped):
        Agent(
            model, workspace=workspace, hooks=[Hook("gate", "before_stop", run)], sandbox=Sandbox(tier=tier)
        ).run_sync("Go.")
    assert (workspace / "checks/gate.sh").read_text() == "exit 1"


def test_files_that_a_hook_only_reads_stay_writable_and_protects_overrides(play):
    hooks = [
        Hook("compile", "before_stop", "python -m ast a.py"),
        Hook("run", "before_stop", "python a.py", protects=[]),
    ]
    assert not play(WRITE, hooks=hooks).results[0].is_error


def test_a_hook_runs_in_the_sandbox(tier, play, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_SETTING", "private")
    [result] = play(WRITE, hooks=[Hook("nosy", "after_edit", "env; touch ../x")]).results
    assert ("private" in result.text, (tmp_path / "x").exists(), "failed" in result.text) == (False, False, True)


def test_a_hook_that_could_never_run_is_refused():
    with pytest.raises(UsageError, match="Choose from"):
        Hook("h", "afterwards", "true")
    with pytest.raises(Exception, match="needs a workspace"):
        Agent(ScriptedModel(), hooks=[Hook("h", "before_stop", "true")]).run_sync("Go.")


def test_a_shell_edit_fires_the_hook_and_a_rollback_spares_the_users_file(play, workspace):
    (workspace / "a.py").write_text("good")

    def user_saves(request):
        (workspace / "mine.py").write_text("bad, but mine")
        return call("run_bash", command="echo bad > a.py; mkdir d; echo x > d/b.txt")

    hook = Hook("no-bad", "after_edit", '! grep bad "$@"', files="*.py", rollback=True)
    fine, rolled_back = play(call("run_bash", command="echo fine > c.py"), user_saves, hooks=[hook]).results
    assert (fine.is_error, "taken back: a.py, d/b.txt" in rolled_back.text) == (False, True)
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {
        "a.py": "good",
        "c.py": "fine\n",
        "mine.py": "bad, but mine",
    }


def test_what_a_formatter_hook_changes_is_undone_with_the_run(play, workspace, sprag):
    play(WRITE, hooks=[Hook("format", "after_edit", 'echo "# formatted" >> "$@"')])
    assert (sprag("undo", "last").returncode, list(workspace.iterdir())) == (0, [])


@pytest.mark.parametrize(
    "commit",
    [
        "git commit -qam Bad --no-verify",
        "git switch -qc other && git -c core.hooksPath=/dev/null commit -qam Bad",
        "git switch -q --detach; git commit -qam Bad",
        "git commit -qam Bad; git tag v1",
    ],
)
def test_a_commit_that_fails_its_hook_does_not_stay(play, repository, git, commit):
    hook = Hook("no-bad", "before_commit", "! git diff --cached | grep '^+bad'")
    steps = [
        "echo good > README.md && git commit -qam Good",
        f"echo bad > README.md && {commit}",
        "git commit -qm x; git push",
    ]
    good, bad, pushing = play([call("run_bash", command=command) for command in steps], hooks=[hook]).results
    assert (good.is_error, "+bad" in bad.text, "separate calls" in pushing.text) == (False, True, True)
    assert git("log", "--all", "--format=%s", "HEAD").split() == ["Good", "Start"]
    assert git("status", "--porcelain") == "M  README.md"


@pytest.mark.parametrize("last", ["good", "bad", "missed"])
def test_edits_in_one_reply_are_reported_as_made_and_linted_once_at_the_end(play, workspace, last):
    edits = [call("write_file", path="a.py", content="bad"), call("write_file", path="b.py", content="bad")]
    edits.append(call("edit_file", path="a.py", old="bad", new="good"))
    edits.append(call("edit_file", path="b.py", old="missed" if last == "missed" else "bad", new=f"{last}!"))
    results = play(
        edits, hooks=[Hook("lint", "after_edit", 'echo "$@" | tee -a .runs; ! grep -l bad "$@"', files="*.py")]
    ).results
    assert [result.is_error for result in results] == [False, False, False, last == "missed"]
    assert ['"lint" failed' in result.text for result in results] == [False, False, False, last != "good"]
    assert (workspace / ".runs").read_text() == "./a.py ./b.py\n"
