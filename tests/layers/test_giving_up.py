import asyncio
import json

import pytest
from support.sharing import write

from sprag import Agent, Hook, RunFailed
from sprag.journal import SqliteJournal
from sprag.layers.giving_up import INSTRUCTION, TRY_AGAIN
from sprag.project import load_agent
from sprag.session import Session
from sprag.testing import ScriptedModel, call


@pytest.mark.parametrize("answer", ["NOT DONE", "NOT DONE: the disk is full.", "\n**NOT DONE.** The disk is full."])
def test_an_admitted_failure_is_not_a_completed_run(sprag, server, answer):
    server.script(answer)
    done = sprag("run", "Back up.", "--model", "anthropic:m")
    assert (done.returncode, done.stdout, f"The model gave up: {answer.strip()}" in done.stderr) == (1, "", True)
    assert " failed " in sprag("runs").stdout


@pytest.mark.parametrize("answer", ["Done. The log said NOT DONE before.", "Not done by me, but done.", "NOT DONEGAL"])
def test_the_words_elsewhere_in_an_answer_are_no_admission(workspace, answer):
    assert Agent(ScriptedModel(answer), workspace=workspace).run_sync("Go.").output == answer


def test_resuming_asks_the_model_again(workspace):
    agent = Agent(model := ScriptedModel("NOT DONE", "Done."), workspace=workspace)
    with pytest.raises(RunFailed):
        agent.run_sync("Go.", id="r")
    assert (agent.resume_sync("r").output, model.notes) == ("Done.", ["Go.", TRY_AGAIN])


def test_giving_up_is_no_way_past_a_stop_hook(play, workspace):
    hook = Hook("made", "before_stop", "test -e made")
    assert play("NOT DONE", call("run_bash", command="touch made"), hooks=[hook]).result.output == "Done."


def test_a_subagent_that_gives_up_gives_its_parent_an_error(play):
    [result] = play(call("delegate", task="Back up."), "NOT DONE: the disk is full.").results
    assert (result.is_error, "the disk is full" in result.text) == (True, True)


def test_an_agent_with_an_output_type_or_no_workspace_is_left_alone(workspace):
    typed, plain = ScriptedModel(call("run_bash", command="false"), "3"), ScriptedModel("NOT DONE")
    assert Agent(typed, workspace=workspace, output_type=int).run_sync("Count.").output == 3
    assert Agent(plain).run_sync("Say the status.").output == "NOT DONE"
    assert INSTRUCTION not in typed.requests[0].system


FAILING, PASSING = call("run_bash", command="false"), call("run_bash", command="true")


@pytest.mark.parametrize(
    ("steps", "is_asked"),
    [
        (["I would edit the file."], True),
        ([PASSING, FAILING, "It seems that the path is wrong."], True),
        ([PASSING, "Sadly, this is not done."], True),
        ([PASSING, "I could not fix it."], True),
        ([PASSING, "It prints:\n```\nNOT DONE export\n```"], True),
        ([FAILING, PASSING, "Fixed."], False),
    ],
)
def test_in_doubt_the_model_is_asked_once_and_the_user_gets_the_first_answer(workspace, steps, is_asked):
    result = Agent(ScriptedModel(*steps), workspace=workspace).run_sync("Go.")
    assert (result.output, result.steps) == (steps[-1], len(steps) + is_asked)


@pytest.mark.parametrize(
    "verdict",
    [
        "NOT DONE",
        "Not done.",
        "I haven't done it.",
        "",
        "DONE or NOT DONE",
        "Maybe.",
        "It isn't DONE.",
        "Done? No.",
        "Done: false",
    ],
)
def test_only_done_completes_and_a_resumed_run_tries_again(workspace, verdict):
    agent = Agent(
        model := ScriptedModel(FAILING, "Try another.", PASSING, "Fixed.", verdict=verdict), workspace=workspace
    )
    with pytest.raises(RunFailed, match="Try another"):
        agent.run_sync("Go.", id="r")
    assert (agent.resume_sync("r").output, model.notes) == ("Fixed.", ["Go.", TRY_AGAIN])


def test_a_passed_check_a_conversation_and_a_subagent_cost_no_further_call(workspace):
    def agent(*steps, **options):
        return Agent(ScriptedModel(*steps, verdict="NOT DONE"), workspace=workspace, **options)

    assert agent(FAILING, "Fine.", hooks=[Hook("tests", "before_stop", "true")]).run_sync("Go.").steps == 2
    assert agent(call("delegate", task="Think."), "A thought.", "Fine.").run_sync("Go.").steps == 3
    session = Session(SqliteJournal(), "talk", lambda: agent("Hello."))
    asyncio.run(session.send("Hi."))
    assert (session.summary.status, session.summary.steps) == ("completed", 1)


@pytest.mark.parametrize("hook", ["", "[[hooks]]\nname = 't'\non = 'before_stop'\nrun = 'true'"])
def test_a_run_that_nothing_checked_says_so(sprag, server, workspace, model, hook):
    (workspace / "sprag.toml").write_text(hook)
    server.script("Nothing to do.")
    done = sprag("run", "Go.", "--model", model, "--json")
    said = ["unchecked" in done.stderr, json.loads(done.stdout.splitlines()[-1])["unchecked"]]
    said += [json.loads(sprag("runs", "--json").stdout)[0]["unchecked"], len(server.verdicts_asked) == 1]
    assert said == [not hook] * 4


@pytest.mark.parametrize(
    ("hook", "unchecked"),
    [({"command": "true"}, False), ({"command": "exit 1"}, True), ({"command": "true", "async": True}, True)],
)
def test_a_stop_hook_of_claude_codes_counts_as_a_check_only_if_it_could_have_refused(workspace, hook, unchecked):
    write(workspace, {".claude/settings.json": json.dumps({"hooks": {"Stop": [{"hooks": [hook]}]}})})
    agent = load_agent(model=ScriptedModel(FAILING, "Fine."))
    assert agent.journal.summary(agent.run_sync("Go.").id).unchecked == unchecked
