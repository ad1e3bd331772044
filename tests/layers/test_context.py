"""Offloading, compaction and skills."""

import itertools
import json
import re

import pytest
from support import events_of
from support.server import Raw, Turn, extends, use

from sprag import Agent, ModelError, RunStopped, RunWaiting, Usage, tool
from sprag.core.messages import Note, Reply, Results
from sprag.models import connect
from sprag.testing import ScriptedModel, call

OVERFLOW = "prompt is too long"


@tool(read_only=True)
def page(n: int, size: int = 1000) -> str:
    """Give some text."""
    return f"page {n} " + "x" * size


def dump() -> str:
    """Give 5 MB."""
    return "".join(f"line {n:07}\n" for n in range(400_000))


def test_a_large_result_goes_to_a_file_that_the_agent_can_read(tier, play):
    def follow(request):
        path = re.search(r"whole is in (\S+):", request.messages[-1].answers[0][1].text)[1]
        return [
            call("read_file", path=path, offset=200_001, limit=1),
            call("run_bash", command=f"wc -l < {path}; rm {path}"),
        ]

    preview, read, counted = play(call("dump"), follow, tools=[dump], window=16_000).results
    assert (len(preview.text) < 3000, "line 0000000" in preview.text, "line 0399999" in preview.text) == (
        True,
        True,
        True,
    )
    assert (read.text.startswith("200001\tline 0200000"), counted.text.startswith("400000"), counted.is_error) == (
        True,
        True,
        True,
    )


def test_without_a_workspace_a_tool_to_read_the_rest_appears_when_it_is_needed(server):
    def follow(body):
        return use("read_output", name=re.search(r'name=\\"(\w+)', json.dumps(body))[1], start=13 * 200_000)

    server.script(Turn(calls=[use("dump")], thinking="Hm."), follow, "Done.")
    Agent("anthropic:m", tools=[dump]).run_sync("Go.")
    assert [[tool["name"] for tool in request["tools"]] for request in server.requests[:2]] == [
        ["dump"],
        ["dump", "read_output"],
    ]
    assert "line 0200000" in server.last


def test_a_thousand_steps_in_a_small_window_keep_the_task_and_the_rules(server, workspace):
    (workspace / "AGENTS.md").write_text("Never touch the blue wire.")
    server.window, steps = 16_000, itertools.count(1)

    def behave(body):
        if "tools" not in body:
            return "A summary that mentions nothing."
        step = next(steps)
        return (
            Turn(calls=[use("page", n=step), use("page", n=-step, size=step)], thinking=f"Step {step}.")
            if step < 1000
            else "Done."
        )

    server.otherwise = behave
    model = connect("anthropic:claude-sonnet-5-6", context_window=16_000)
    agent = Agent(model, tools=[page], workspace=workspace, max_steps=2000, max_cost=100)
    result = agent.run_sync("Read every page, «exactly» once.")

    assert ("Never touch the blue wire." in server.last, "Read every page, «exactly» once." in server.last) == (
        True,
        True,
    )
    own = [body for body, request in zip(server.bodies, server.requests, strict=True) if "tools" in request]
    breaks = sum(not extends(later, earlier) for earlier, later in itertools.pairwise(own))
    compactions = len(events_of(agent, result.id, "prefix_started")) - 1
    assert (len(own), breaks, result.steps) == (1000, compactions, 1000 + compactions)
    assert 20 < compactions < 100
    assert {request["model"] for request in server.requests if "tools" not in request} == {"claude-haiku-5-5"}


def step(n, tokens):
    return Reply(calls=(call("page", n=n), call("page", n=-n)), usage=Usage(tokens), cost=0.0)


@pytest.mark.parametrize(("window", "limit"), [(100_000, 80_000), (1_000_000, 150_000), (None, 150_000)])
def test_compaction_starts_by_reported_usage_and_cuts_between_rounds(play, window, limit):
    model = play(step(1, 10), step(2, limit - 2000), step(3, limit), "The summary.", tools=[page], window=window)
    assert [request.purpose for request in model.requests] == ["step"] * 3 + ["summary", "step"]
    assert [type(message) for message in model.requests[-1].messages] == [Note, Note, Reply, Results]
    assert [result.text[:7] for result in model.results] == ["page 3 ", "page -3"]
    assert "page 1" in model.requests[3].messages[0].text


def test_the_users_words_and_deeper_rules_survive_word_for_word(workspace):
    (workspace / "api").mkdir()
    (workspace / "api/AGENTS.md").write_text("Version every route.")
    first = [call("run_bash", command="ls api"), call("ask_user", question="Which port?"), "Done."]
    model = ScriptedModel(*first, step(1, 10), step(2, 200_000), "Nothing of note.", "Done.")
    agent = Agent(model, tools=[page], workspace=workspace, person=lambda asked: "Port 8443.")
    agent.resume_sync(agent.run_sync("First task.").id, "Second task.")
    kept = "\n".join(model.notes)
    assert [
        text for text in ("First task.", "Version every route.", "Port 8443.", "Second task.") if text not in kept
    ] == []
    assert "Nothing of note." in model.notes[-1]


@pytest.mark.parametrize(
    "then", [[step(1, 10), step(2, 200_000), "Nothing of note."], ["NOT DONE: no."]], ids=["compaction", "attempt"]
)
def test_a_file_that_came_with_an_answer_outlasts_a_fresh_context(workspace, tmp_path, then):
    (spec := tmp_path / "spec.txt").write_text("The port is 8443.")
    model = ScriptedModel(call("ask_user", question="Which port?"), *then, "Done.")
    agent = Agent(model, tools=[page], workspace=workspace, attempts=2)
    with pytest.raises(RunWaiting):
        agent.run_sync("Serve it.", id="r")
    agent.resume_sync("r", ["See the file.", spec])
    assert (model.steps, "\n".join(model.notes).count("The port is 8443.")) == ([], 1)


def test_a_blank_summary_leaves_the_history_as_it_was_and_is_not_asked_for_at_every_step(play):
    model = play(step(1, 10), step(2, 81_000), " ", step(3, 82_000), step(4, 83_000), tools=[page], window=100_000)
    assert len(model.results) == 8


def test_compaction_that_does_not_help_is_not_repeated(play):
    model = play(
        step(1, 10), step(2, 85_000), "Summary.", *(step(n, 85_000) for n in range(3, 8)), tools=[page], window=100_000
    )
    assert [request.purpose for request in model.requests].count("summary") == 1


def test_an_overflow_is_compacted_and_retried_once(model, server):
    overflow = Raw(400, {"error": {"message": OVERFLOW}})
    server.script(use("page", n=1), use("page", n=2), overflow, "Summary.", "Done.")
    assert Agent(model, tools=[page]).run_sync("Go.").output == "Done."
    server.script(use("page", n=1), use("page", n=2), overflow, "Summary.", overflow)
    with pytest.raises(RunStopped, match="doesn't fit"):
        Agent(model, tools=[page]).run_sync("Go.")


def test_a_batch_of_results_that_alone_fills_the_window_is_shortened(play):
    model = play([call("page", n=n, size=3000) for n in range(20)], tools=[page], window=8000)
    assert sum(len(result.text) for result in model.results) < 8000


def test_instructions_that_alone_exceed_the_window_are_named_before_any_request(workspace):
    (workspace / "AGENTS.md").write_text("A rule. " * 20_000)
    model = ScriptedModel(context_window=16_000)
    with pytest.raises(RunStopped, match=r"roughly: the instructions \(AGENTS.md included\) 40,"):
        Agent(model, workspace=workspace).run_sync("Go.")
    assert model.requests == []


def test_the_runs_own_model_summarises_if_the_cheaper_one_cannot():
    model = ScriptedModel(step(1, 10), step(2, 200_000), "Summary.", "Done.")
    model.cheaper = ScriptedModel(ModelError("No such model.", "not_found"))
    assert Agent(model, tools=[page]).run_sync("Go.").output == "Done."
    assert "Summary." in model.notes[-1]


def test_skills_are_listed_by_description_and_loaded_on_demand(tier, play, workspace, tmp_path):
    files = {
        workspace
        / ".claude/skills/deploy/SKILL.md": "\ufeff---\r\ndescription: Use when: shipping\r\n---\r\nRun make ship.",
        tmp_path
        / "nobody-home/.agents/skills/pdf/skill.md": "---\nname: pdf\ndescription: >\n  Reads\n  PDFs\n---\nSee notes.",
        tmp_path / "nobody-home/.agents/skills/pdf/notes": "The notes.",
        workspace / ".agents/skills/bare/SKILL.md": "No front matter.",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    model = play([call("load_skill", name="deploy"), call("run_bash", command=f"cat {list(files)[2]}")])
    assert (
        ":\n- bare: No front matter.\n- deploy: Use when: shipping\n- pdf: Reads PDFs\n\n" in model.requests[0].system
    )
    assert [result.text.splitlines()[0] for result in model.results] == ["Run make ship.", "The notes."]
