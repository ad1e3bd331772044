import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

import pytest
from pydantic import BaseModel
from support import ROOT
from support.crashing import Crash, crashes

from sprag import Agent, RunStopped, RunWaiting, StepFailed, workflow
from sprag.journal.sqlite import SqliteJournal
from sprag.testing import ScriptedModel, call


class Total(BaseModel):
    count: int


def echoing(asked):
    def step(request):
        asked.append(request.messages[0].text)
        return request.messages[0].text.upper()

    return Agent(ScriptedModel(*[step] * 99))


def test_a_crash_at_every_event_pays_for_no_finished_run_and_repeats_no_step(tmp_path):
    def attempt(crashing, reopened):
        asked, effects = [], []
        agent = echoing(asked)

        def count(words) -> Total:
            effects.append("count")
            return Total(count=len(words))

        async def script(flow, task) -> Total:
            words = [await flow.run("first", agent, task)]
            for round in range(2):
                words += await asyncio.gather(*(flow.run("each", agent, f"{name}{round}") for name in "ab"))
            assert words == ["GO", "A0", "B0", "A1", "B1"]
            return await flow.step("count", count, words)

        try:
            workflow(journal=crashing)(script).run_sync("go", id="w")
        except Crash:
            children = {event.child for event in reopened.read("w") if event.type == "child_started"}
            finished = [run.task for run in map(reopened.summary, children) if run and run.status == "completed"]
            try:
                assert workflow(journal=reopened)(script).run_sync("go", id="w").output == Total(count=5)
            except RunWaiting:
                assert "step_finished" not in [event.type for event in reopened.read("w")]
            assert ([task for task in finished if asked.count(task) != 1], len(effects) <= 1) == ([], True)
            return True
        return False

    assert crashes(tmp_path, attempt) > 40


def test_one_budget_covers_all_the_agents_and_a_higher_one_goes_on():
    asked = []

    async def script(flow, task):
        async with asyncio.TaskGroup() as group:
            return [await group.create_task(flow.run("each", echoing(asked), f"t{n}")) for n in range(5)]

    with pytest.raises(RunStopped, match="limit of 3 steps"):
        workflow(max_steps=3)(script).run_sync("go", id="w")
    result = workflow(script).resume_sync("w")
    assert (result.output, result.steps, set(Counter(asked).values())) == (["T0", "T1", "T2", "T3", "T4"], 5, {1})


def test_a_branch_that_waits_lets_the_others_finish_and_the_answer_reaches_it():
    asked = []

    def send():
        """Send."""

    sender = Agent(ScriptedModel(call("send"), "Sent."), tools=[send], approvals=["send"])

    @workflow
    async def script(flow, task):
        return await asyncio.gather(flow.run("send", sender, task), flow.run("other", echoing(asked), task))

    with pytest.raises(RunWaiting):
        script.run_sync("go", id="w")
    assert (script.resume_sync("w", approve=True).output, asked) == (["Sent.", "GO"], ["go"])


def test_a_caught_failure_is_replayed_and_an_uncaught_one_is_tried_again():
    tries = Counter()

    def flaky(name):
        tries[name] += 1
        return 1 / (tries[name] - 1)

    @workflow
    async def script(flow, task):
        with pytest.raises(StepFailed):
            await flow.step("caught", flaky, "caught")
        return await flow.step("uncaught", flaky, "uncaught")

    with pytest.raises(StepFailed, match="uncaught raised ZeroDivisionError"):
        script.run_sync("go", id="w")
    assert (script.resume_sync("w").output, tries) == (1, {"caught": 1, "uncaught": 2})


def test_agents_that_write_take_turns_in_the_workflows_workspace(workspace, sprag):
    def writer(name):
        return Agent(ScriptedModel(call("run_bash", command=f"echo {name} > {name}"), "Done."), workspace=workspace)

    @workflow(workspace=workspace)
    async def script(flow, task):
        await asyncio.gather(*(flow.run(name, writer(name), task) for name in "ab"))

    script.run_sync("go")
    assert sprag("undo", "last").stdout.splitlines()[:2] == ["undid a", "undid b"]


def test_the_example_revises_until_all_three_reviewers_accept(server, monkeypatch):
    def reply(body):
        task = body["input"][0]["content"]
        if "You review" not in body["instructions"]:
            return "A cheap plan." if "cost: Too dear." in task else "A plan."
        return json.dumps(
            {"accepted": "cheap" in task or "for cost" not in body["instructions"], "objection": "Too dear."}
        )

    server.otherwise = reply
    monkeypatch.setenv("SPRAG_MODEL", "openai:gpt-6.2-sol")
    done = subprocess.run(
        [sys.executable, ROOT / "examples/review_workflow.py", "Move."], capture_output=True, text=True
    )
    assert (done.stdout, len(server.requests)) == ("A cheap plan.\n", 8)


def test_a_step_that_may_have_had_its_effect_never_runs_again_without_approval():
    sent = []

    @workflow
    async def script(flow, task):
        await flow.step("send", lambda: sent.append(1) or object())

    with pytest.raises(StepFailed, match="ran, but its result"):
        script.run_sync("go", id="w")
    for _ in range(2):
        with pytest.raises(RunWaiting):
            script.run_sync("go", id="w")
        with pytest.raises(StepFailed, match="not run again"):
            script.resume_sync("w", approve=False)
    assert sent == [1]


def test_branches_start_in_the_order_written_however_long_each_takes_to_claim(tmp_path):
    class SlowAtFirst(SqliteJournal):
        @contextmanager
        def claim(self, run_id, **options):
            time.sleep({"w~a": 0.2, "w~b": 0.1}.get(run_id, 0))
            with super().claim(run_id, **options) as owner:
                yield owner

    async def script(flow, task):
        return await asyncio.gather(*(flow.run(name, echoing([]), name) for name in "abc"))

    journal = SlowAtFirst(tmp_path / "journal.db")
    assert workflow(journal=journal)(script).run_sync("go", id="w").output == ["A", "B", "C"]
    assert [event.name for event in journal.read("w") if event.type == "child_started"] == ["a", "b", "c"]
