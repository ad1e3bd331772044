import asyncio
import itertools
import threading

import pytest
from support import processes_with, unique_seconds, wait_until
from support.server import Turn, use

from sprag import Agent, Hook, RunStopped, RunWaiting, Sandbox, UsageError, tool
from sprag.core.messages import Reply, Results
from sprag.journal import SqliteJournal
from sprag.testing import ScriptedModel, call


def by_task(**scripts):
    """A model that follows one script for each task, however the runs interleave."""

    def step(request):
        return scripts[request.messages[0].text][sum(isinstance(message, Reply) for message in request.messages)]

    return ScriptedModel(*[step] * 500)


def test_a_child_has_a_fresh_context_and_its_answer_and_steps_come_back(play, workspace, sprag):
    model = play(call("delegate", task="Write a."), call("write_file", path="a", content="x"), "Wrote it.")
    assert [message.text for message in model.requests[1].messages] == ["Write a."]
    assert ([result.text for result in model.results], model.result.steps) == (["Wrote it."], 4)
    assert "+x" in sprag("diff", "last").stdout


def test_read_only_children_run_side_by_side_and_cannot_write(tier, play, workspace):
    (workspace / "a").write_text("hello")
    together = threading.Barrier(3, timeout=30)

    @tool(read_only=True)
    def meet():
        """Wait for the others."""
        together.wait()

    attempts = [call("meet"), call("run_bash", command="cat a; touch b"), call("write_file", path="c", content="")]
    model = by_task(go=[[call("delegate", task="look", read_only=True)] * 3, "Done."], look=[attempts, "Seen."])
    Agent(model, tools=[meet], workspace=workspace).run_sync("go")
    met, shell, written = (result for _, result in model.requests[-2].messages[-1].answers)
    assert (met.is_error, shell.text.startswith("hello"), "no tool named write_file" in written.text) == (
        False,
        True,
        True,
    )
    assert [path.name for path in workspace.iterdir()] == ["a"]


def test_read_only_childrens_commands_do_not_disturb_each_other_where_writes_are_not_tracked(workspace):
    looks = [call("run_bash", command=f"echo {number}") for number in range(15)]
    model = by_task(go=[[call("delegate", task="look", read_only=True)] * 4, "Done."], look=[*looks, "Seen."])
    Agent(model, workspace=workspace, sandbox=Sandbox(tier="off")).run_sync("go")
    latest = [request.messages[-1] for request in model.requests]
    results = [result for it in latest if isinstance(it, Results) for _, result in it.answers]
    assert [result.is_error for result in results] == [False] * (4 * 15 + 4)


@pytest.mark.parametrize("via", ["delegate", "helper"])
def test_a_child_has_its_parents_hooks_and_sandbox(workspace, tmp_path, via):
    commands = [call("run_bash", command=command) for command in ("touch forbidden", "touch ../x", "echo bad > a.py")]
    model = by_task(go=[call(via, task="do"), "Done."], do=[commands, "Tried."])
    hooks = [
        Hook("no", "before_tool", lambda event: "forbidden" not in event.input["command"], tool="run_bash"),
        Hook("lint", "after_edit", "false", rollback=True),
    ]
    helper = Agent(model, name="helper", description="Helps.", workspace=tmp_path / "project", layers=[])
    Agent(model, tools=[helper], workspace=workspace, hooks=hooks).run_sync("go")
    assert [result.is_error for _, result in model.requests[-2].messages[-1].answers] == [True] * 3
    assert (list(workspace.iterdir()), (tmp_path / "x").exists()) == ([], False)


def test_depth_is_limited_and_one_budget_covers_the_tree(workspace):
    script = {"go": [[call("delegate", task="go", read_only=True)] * 3, "Done."]}
    assert Agent(by_task(**script), workspace=workspace).run_sync("go").steps == 2 * (1 + 3 + 9)
    model = by_task(**script)
    with pytest.raises(RunStopped, match="limit of 7 steps"):
        Agent(model, workspace=workspace, max_steps=7).run_sync("go", id="r")
    assert len(model.requests) == 7
    assert Agent(model, workspace=workspace).resume_sync("r").steps == 26


def test_cancelling_reaches_every_child(workspace):
    seconds = unique_seconds()
    model = by_task(
        go=[[call("delegate", task="nap", read_only=True)] * 2], nap=[call("run_bash", command=f"sleep {seconds}")]
    )

    async def cancel_midway():
        running = asyncio.create_task(Agent(model, workspace=workspace).run("go", id="r"))
        await asyncio.to_thread(wait_until, lambda: len(processes_with(seconds)) == 2)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(cancel_midway())
    assert processes_with(seconds) == []
    children = {event.child for event in SqliteJournal().read("r") if getattr(event, "child", None)}
    assert [SqliteJournal().summary(id).status for id in ("r", *children)] == ["cancelled"] * 3


def test_a_childs_question_waits_in_the_parent_and_resumes_with_it(workspace):
    model = by_task(
        go=[call("delegate", task="ask"), "Done."], ask=[call("ask_user", question="Port?"), "It is known."]
    )
    with pytest.raises(RunWaiting, match="Port"):
        Agent(model, workspace=workspace).run_sync("go", id="r")
    assert Agent(model, workspace=workspace).resume_sync("r", "8443").steps == 4
    assert "8443" in model.requests[2].messages[-1].answers[0][1].text


def test_a_child_that_fails_is_an_error_result_and_a_typed_answer_is_json():
    counter = Agent(ScriptedModel("[1, 2]", *[""] * 4), name="count", instructions="You count.", output_type=list[int])
    model = ScriptedModel(call("count", task="Count."), call("count", task="Again."), "Done.")
    Agent(model, tools=[counter]).run_sync("Go.")
    assert (model.results[0].text, "did not finish" in model.results[1].text) == ("[1,2]", True)
    with pytest.raises(UsageError, match="name="):
        Agent(model, tools=[Agent(model)])


def test_a_handoff_passes_the_conversation_on_and_back_under_the_first_agents_checks(server):
    def refund(amount: int):
        """Refund."""
        return f"Refunded {amount}."

    def team():
        billing = Agent("anthropic:b", name="billing", instructions="You handle refunds.", tools=[refund])
        triage = Agent(
            "anthropic:t", name="triage", instructions="You triage.", handoffs=[billing], approvals=["refund"]
        )
        billing.handoffs.append(triage)
        return triage

    turns = [use("transfer_to_billing"), use("refund", amount=5), use("transfer_to_triage")]
    server.script(*(Turn(calls=[turn], thinking="Hm.") for turn in turns), "All done.")
    with pytest.raises(RunWaiting, match="amount: 5"):
        team().run_sync("I want a refund.", id="r")
    assert team().resume_sync("r", approve=True).output == "All done."
    assert [(request["model"], request["system"][0]["text"]) for request in server.requests] == [
        *itertools.chain([("t", "You triage.")], [("b", "You handle refunds.")] * 2, [("t", "You triage.")])
    ]
    assert ("I want a refund." in server.last, "Refunded 5." in server.last) == (True, True)
