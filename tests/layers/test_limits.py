import itertools

import pytest
from support.server import use

from sprag import Agent, Hook, ModelError, RunStopped, ToolError
from sprag.core.messages import Reply
from sprag.testing import ScriptedModel, call


def work(n: int = 0) -> int:
    """Work."""
    return n


def test_the_step_limit_is_on_by_default_and_is_for_each_message():
    model = ScriptedModel(*(call("work", n=n) for n in range(101)), "Done.", "Again.")
    with pytest.raises(RunStopped, match="100 steps"):
        Agent(model, tools=[work]).run_sync("Go.", id="r")
    with pytest.raises(RunStopped):
        Agent(model, tools=[work]).resume_sync("r")
    assert Agent(model, tools=[work], max_steps=102).resume_sync("r").steps == 102
    assert Agent(model, tools=[work], max_steps=1).resume_sync("r", "More.").output == "Again."


def test_the_cost_limit_is_on_by_default():
    model = ScriptedModel(*(Reply(calls=(call("work", n=n),), cost=2.0) for n in range(9)))
    with pytest.raises(RunStopped, match=r"\$5"):
        Agent(model, tools=[work]).run_sync("Go.")
    assert len(model.requests) == 3


def test_a_limit_holds_with_a_list_of_layers_of_ones_own():
    with pytest.raises(RunStopped):
        Agent(ScriptedModel(call("work"), "Done."), tools=[work], layers=[], max_steps=1).run_sync("Go.")


def fail(n: int):
    """Fail."""
    raise ToolError(f"1 failed in 0.{n}s")


@pytest.mark.parametrize(
    "steps",
    [
        [call("work", n=n % 2) for n in range(10)],
        [call("fail", n=n) for n in range(10)],
        [call("nothing", n=n) for n in range(10)],
    ],
)
def test_a_cycle_or_the_same_failure_is_stopped_within_ten_steps(steps):
    with pytest.raises(RunStopped, match="circles"):
        Agent(ScriptedModel(*steps), tools=[work, fail]).run_sync("Go.")


def test_a_silent_failure_is_the_same_however_long_its_hook_took(workspace):
    times = itertools.count()
    hook = Hook("tests", "after_tool", lambda event: f"1 failed in 0.{next(times)}s")
    model = ScriptedModel(*[call("run_bash", command="false")] * 10)
    with pytest.raises(RunStopped, match="circles"):
        Agent(model, workspace=workspace, hooks=[hook]).run_sync("Go.")


def test_respacing_a_command_is_no_progress(workspace):
    model = ScriptedModel(*(call("run_bash", command=f"rm {' ' * n}-f a.txt") for n in range(12)))
    with pytest.raises(RunStopped, match="circles"):
        Agent(model, workspace=workspace).run_sync("Go.")


def test_polling_whose_result_changes_goes_on(play):
    progress = itertools.count()

    def poll() -> str:
        """Poll."""
        return f"{next(progress)}% done"

    assert play(*[call("poll")] * 30, tools=[poll]).notes == ["Work."]


def test_different_searches_that_find_nothing_go_on(play):
    assert play(*(call("run_bash", command=f"grep -r word{n} .") for n in range(8))).notes == ["Work."]


def test_each_attempt_of_a_retried_call_counts_against_the_budget():
    model = ScriptedModel(*[ModelError("Overloaded.", "transient", retry_after=0)] * 4, "Done.")
    with pytest.raises(RunStopped, match="limit of 2 steps"):
        Agent(model, max_steps=2).run_sync("Go.")
    assert len(model.requests) == 2


def test_a_cost_limit_that_the_user_set_needs_a_price(sprag, server, workspace):
    server.otherwise = use("run_bash", command="true")
    run = ["run", "Go.", "--model", "anthropic:acme-9", "--max-cost", "0.01"]
    refused = sprag(*run)
    assert (refused.returncode, '"anthropic:acme-9" = { input' in refused.stderr, server.requests) == (2, True, [])
    (workspace / "sprag.toml").write_text('[prices]\n"anthropic:acme-9" = { input = 100, output = 500 }')
    assert (sprag(*run).returncode, len(server.requests)) == (3, 1)


def test_a_limit_on_a_model_that_reports_no_cost_stops_the_run():
    with pytest.raises(RunStopped, match="can't hold"):
        Agent(ScriptedModel(Reply("Hello.")), max_cost=1).run_sync("Go.")


@pytest.mark.parametrize(("name", "options"), [("anthropic:acme-9", {}), ("ollama:small", {"max_cost": 1})])
def test_the_default_limit_and_a_local_model_need_no_price(server, name, options):
    server.script("Hello.")
    assert Agent(name, **options).run_sync("Go.").output == "Hello."
