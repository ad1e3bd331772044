"""A failed attempt is undone, and the next starts with a fresh context, under one budget."""

import pytest
from support.server import use

from sprag import Agent, Guard, Hook, Note, RunFailed, RunStopped, UsageError, tool
from sprag.core.events import ModelCalled, Notice
from sprag.testing import ScriptedModel, call

GIVES_UP = "NOT DONE: the parser is beyond me."


def run(command, **more):
    return call("run_bash", command=command, **more)


def texts(request):
    return [message.text for message in request.messages if isinstance(message, Note)]


def files(workspace):
    return sorted(path.name for path in workspace.iterdir() if path.name != ".git")


@pytest.mark.parametrize(
    ("failing", "reason"),
    [
        ([GIVES_UP], "the parser is beyond me"),
        ([run("cat absent")] * 7, "going in circles: 6 steps in a row showed nothing new. Its last call: run_bash"),
        (["Done."] * 5, "A stop hook refused the answer 5 times"),
    ],
)
def test_each_way_to_fail_is_undone_and_the_next_attempt_knows_only_why(play, repository, git, failing, reason):
    wrong = run("echo wrong > wrong.txt; echo x >> README.md; git -c user.name=A -c user.email=a@b commit -qam Wrong")
    hooks = [Hook("tests", "before_stop", "test -e right.txt")] if "hook" in reason else []
    model = play(wrong, *failing, run("cat absent"), run("touch right.txt"), attempts=2, hooks=hooks)

    fresh = model.requests[len(failing) + 1]
    [task, told] = fresh.messages
    assert (task, fresh.system) == (model.requests[0].messages[0], model.requests[0].system)
    assert (reason in told.text, "Attempt 1 changed README.md, wrong.txt." in told.text) == (True, True)
    assert (files(repository), git("log", "--format=%s"), git("diff")) == (["README.md", "right.txt"], "Start", "")
    assert model.result.steps == len(failing) + 4


def test_the_last_attempts_work_stays_and_the_run_has_failed(workspace):
    model = ScriptedModel(*(step for name in "abc" for step in (run(f"touch {name}"), f"NOT DONE: {name} failed.")))
    with pytest.raises(RunFailed, match=r"All 3 attempts failed\. The model gave up: NOT DONE: c failed"):
        (agent := Agent(model, workspace=workspace, attempts=3)).run_sync("Go.", id="r")
    [_, told] = texts(model.requests[4])
    assert (files(workspace), "a failed" in told, "b failed" in told) == (["c"], True, True)
    assert len(list(agent.journal.read("r", only=[ModelCalled]))) == 6
    news = [it.text[:21] for it in agent.journal.read("r", only=[Notice]) if it.text.startswith("Attempt")]
    assert news == ["Attempt 1 of 3 failed", "Attempt 2 of 3 failed"]


def test_attempts_share_one_budget(workspace):
    model = ScriptedModel(run("touch a"), GIVES_UP, run("touch b"), "Done.")
    with pytest.raises(RunStopped, match="limit of 3 steps"):
        Agent(model, workspace=workspace, attempts=5, max_steps=3).run_sync("Go.")
    assert files(workspace) == ["b"]


def test_work_is_not_undone_when_no_budget_is_left_to_do_better(workspace):
    with pytest.raises(RunFailed, match="no further attempt, because the budget is spent"):
        Agent(ScriptedModel(run("touch a"), GIVES_UP), workspace=workspace, attempts=2, max_steps=2).run_sync("Go.")
    assert files(workspace) == ["a"]


def test_the_users_edits_to_other_files_stay(play, workspace):
    def user_edits(request):
        (workspace / "mine.txt").write_text("Mine.")
        return GIVES_UP

    play(run("touch a"), user_edits, run("touch b"), attempts=2)
    assert files(workspace) == ["b", "mine.txt"]


def test_a_file_that_the_user_has_edited_too_ends_the_attempts_and_nothing_is_undone(play, workspace):
    def user_edits(request):
        (workspace / "a").write_text("Mine.")
        return GIVES_UP

    with pytest.raises(RunStopped, match=r"(?s)beyond me.*no further attempt, because this one could not be undone"):
        play(run("touch a b"), user_edits, attempts=2)
    assert (files(workspace), (workspace / "a").read_text()) == (["a", "b"], "Mine.")


def test_a_later_attempt_cannot_overwrite_an_edit_that_only_an_earlier_one_has_seen(play, repository):
    def user_edits(request):
        (repository / "README.md").write_text("Mine.")
        return call("read_file", path="README.md")

    play(user_edits, GIVES_UP, call("write_file", path="README.md", content="Blind."), attempts=2)
    assert (repository / "README.md").read_text() == "Mine."


def test_work_that_the_user_has_committed_is_not_undone(play, repository, git):
    def user_commits(request):
        git("commit", "-qam", "Good enough")
        return GIVES_UP

    with pytest.raises(RunStopped, match=r"you have committed files that this one changed: README\.md"):
        play(run("echo more >> README.md"), user_commits, attempts=2)
    assert git("status", "--short") == ""


def test_a_check_that_passed_in_an_undone_attempt_does_not_vouch_for_the_next(workspace):
    steps = [run("touch a.py"), run("ls a.py"), GIVES_UP, run("cat absent"), "I could not do it."]
    model, guard = ScriptedModel(*steps, verdict="NOT DONE"), Guard("listed", requires="ls", files="*.py")
    with pytest.raises(RunFailed, match="All 2 attempts failed"):
        Agent(model, workspace=workspace, guards=[guard], attempts=2).run_sync("Go.")


def test_changes_whose_writer_is_unknown_are_never_undone_unasked(play, workspace, untracked):
    with pytest.raises(RunStopped, match="some changes may be yours and not the agent's: a"):
        play(run("touch a"), GIVES_UP, attempts=2)
    assert files(workspace) == ["a"]


def test_only_the_latest_message_is_tried_again_and_all_that_the_user_said_is_kept(workspace):
    steps = [run("touch first"), "Done.", call("ask_user", question="Tabs?"), run("touch a"), GIVES_UP]
    model = ScriptedModel(*steps, run("touch b"), "Done.")
    agent = Agent(model, workspace=workspace, attempts=2, person=lambda asked: "Spaces, always.")
    agent.run_sync("One.", id="r")
    agent.resume_sync("r", "Two.")
    fresh = model.requests[5]
    assert (files(workspace), fresh.messages[:5]) == (["b", "first"], model.requests[2].messages)
    assert (len(fresh.messages), "Spaces, always." in fresh.messages[5].text) == (7, True)


def test_the_next_attempt_is_told_of_calls_that_no_undo_reaches(play):
    def refund(order: int) -> str:
        """Pay an order back."""
        return "Paid."

    @tool(read_only=True)
    def look_up(order: int) -> str:
        """Find an order."""
        return "Found."

    steps = [call("look_up", order=7), call("refund", order=7), run("true"), GIVES_UP, run("true")]
    told = texts(play(*steps, tools=[refund, look_up], attempts=2).requests[4])[-1]
    assert 'before you repeat one: refund {"order": 7}.' in told


@pytest.mark.parametrize("tier", ["bubblewrap"], indirect=True)
def test_a_job_ends_with_its_attempt(play, workspace, tier):
    job = run("while :; do date >> log; sleep 0.01; done", background=True)
    model = play(job, run("sleep 0.2"), GIVES_UP, run("sleep 0.2"), attempts=2)
    assert (files(workspace), len(model.requests[3].messages)) == ([], 2)


def test_a_new_attempt_starts_with_the_agent_that_began_the_last(workspace):
    second = Agent(ScriptedModel(run("touch a"), GIVES_UP), workspace=workspace, name="second", description="Helps.")
    model = ScriptedModel(call("transfer_to_second"), run("touch b"), "Done.")
    Agent(model, workspace=workspace, name="first", handoffs=[second], attempts=2).run_sync("Go.")
    assert files(workspace) == ["b"]


@pytest.mark.parametrize("last", ["attempt_failed", "checkpoint_taken", "files_changed", "undone", "prefix_started"])
def test_a_run_that_dies_between_two_attempts_goes_on_with_the_second(workspace, last):
    class Died(BaseException):
        pass

    seen = []

    def die(event):
        seen.append(event.type)
        if "attempt_failed" in seen and event.type == last and seen.count("died") == 0:
            seen.append("died")
            raise Died

    hooks = [Hook("tests", "before_stop", "test ! -e a", most_refusals=1)]
    model = ScriptedModel(run("touch a"), "Done.", run("touch b"), "Done.")
    agent = Agent(model, workspace=workspace, attempts=2, hooks=hooks)
    with pytest.raises(Died):
        agent.run_sync("Go.", id="r", on_event=die)
    agent.resume_sync("r")
    assert (files(workspace), len(model.requests), len(model.requests[2].messages)) == (["b"], 4, 2)


@pytest.mark.parametrize("attempts", [0, -1, 1.5, "2"])
def test_a_wrong_number_is_refused(attempts):
    with pytest.raises(UsageError, match="attempts must be a whole number above zero"):
        Agent(ScriptedModel(), attempts=attempts)


def test_without_checkpoints_it_is_refused_before_anything_is_spent(workspace):
    with pytest.raises(UsageError, match="can't be undone without checkpoints"):
        Agent(ScriptedModel(), workspace=workspace, attempts=2, without=["checkpoints"]).run_sync("Go.")


def test_the_command_line_tries_again_under_each_provider_and_undo_covers_it_all(sprag, server, model, repository):
    server.script(use("run_bash", command="touch a"), GIVES_UP, use("run_bash", command="touch b"), "Done.")
    done = sprag("run", "Go.", "--model", model, "--attempts", "2")
    assert (done.returncode, files(repository)) == (0, ["README.md", "b"])
    assert "! Attempt 1 of 2 failed. The model gave up" in done.stderr
    assert "Nothing of the run" in sprag("undo", "last", "--redo").stderr
    assert "touch a" in sprag("show", "last").stdout
    assert (sprag("undo", "last").returncode, files(repository)) == (0, ["README.md"])
