import ast
import asyncio
import threading
from typing import Literal

import pytest
from pydantic import BaseModel
from support import ROOT, events_of

from sprag import Agent, Layer, RunFailed, ToolResult, UsageError, View, default_layers, events, tool
from sprag.core.messages import Results
from sprag.testing import ScriptedModel, call


def test_the_loop_is_at_most_fifty_lines_of_code_imports_included():
    source = (ROOT / "src/sprag/core/loop.py").read_text()
    code = [line for line in source.splitlines() if line.strip() and not line.strip().startswith(("#", '"""'))]
    assert len(code) <= 50
    assert any(isinstance(node, ast.While) for node in ast.walk(ast.parse(source)))


def test_read_only_calls_run_side_by_side_and_others_in_order():
    together, order = threading.Barrier(12, timeout=20), []

    @tool(read_only=True)
    def look(n: int) -> int:
        """Look."""
        together.wait()
        return n

    async def change(n: int) -> int:
        """Change."""
        await asyncio.sleep(0.02 if n == 20 else 0)
        order.append(n)
        return n

    model = ScriptedModel(
        [*(call("look", n=n) for n in range(12)), call("change", n=20), call("change", n=21)], "Done."
    )
    Agent(model, tools=[look, change]).run_sync("Go.")
    assert order == [20, 21]
    assert [result.text for result in model.results] == [*map(str, range(12)), "20", "21"]
    assert [type(message) for message in model.requests[-1].messages].count(Results) == 1


class Forecast(BaseModel):
    city: str
    degrees: int


def test_output_is_validated_corrected_and_stored():
    model = ScriptedModel("It is warm.", '{"city": "Austin"}', '```json\n{"city": "Austin", "degrees": 31}\n```')
    agent = Agent(model, output_type=Forecast)
    assert agent.run_sync("Weather?", id="w").output == Forecast(city="Austin", degrees=31)
    assert "degrees: Field required" in model.notes[-1]
    assert agent.run_sync("Weather?", id="w").output == Forecast(city="Austin", degrees=31)


def test_an_answer_may_mention_a_tool(play):
    answer = "I used write_file, as in `write_file(path, content)`.\nrun_bash showed no `<tool_call>` errors."
    answer += '\n```python\ndata = read_file("x.csv")\n```'
    assert Agent(ScriptedModel(answer), workspace=".").run_sync("Go.").output == answer


def test_an_id_makes_a_run_idempotent():
    model = ScriptedModel(RuntimeError("broken"), "Done.")
    with pytest.raises(RunFailed, match="broken") as raised:
        Agent(model).run_sync("Go.", id="job")
    assert raised.value.run_id == "job"
    assert [Agent(model).run_sync("Go.", id="job").output for _ in range(2)] == ["Done.", "Done."]
    assert len(model.requests) == 2
    with pytest.raises(UsageError, match="another task"):
        Agent(model).run_sync("Something else.", id="job")


@pytest.mark.parametrize(
    ("task", "id"), [(" ", None), ("Go.", "../x"), ("Go.", "last"), ("x" * 5_000_000, None)], ids=range(4)
)
def test_a_bad_task_or_id_is_refused(task, id):
    with pytest.raises(UsageError):
        Agent(ScriptedModel()).run_sync(task, id=id)


def test_a_huge_result_is_bounded_with_head_and_tail_kept():
    def dump() -> str:
        """Dump."""
        return "HEAD" + "x" * 5_000_000 + "TAIL"

    model = ScriptedModel(call("dump"), "Done.")
    Agent(model, tools=[dump], layers=[]).run_sync("Go.")
    [result] = model.results
    assert (result.text[:4], result.text[-4:], len(result.text) < 51_000) == ("HEAD", "TAIL", True)


@pytest.mark.parametrize("name", dict.fromkeys(name for layer in default_layers() for name in layer.names()))
def test_each_default_layer_can_be_removed_alone(play, workspace, name):
    steps = [call("write_file", path="a.txt", content="hello"), call("run_bash", command="cat a.txt")]
    assert play(*steps, without=[name]).results[1].text.startswith("hello")


def test_with_no_layers_an_empty_reply_is_still_no_answer():
    with pytest.raises(RunFailed, match="empty"):
        Agent(ScriptedModel(""), layers=[]).run_sync("Go.")


class Counted(events.Event):
    type: Literal["counted"] = "counted"


class Count(View):
    sees = (Counted,)
    total = 0

    def apply(self, event):
        self.total += 1


class Counter(Layer):
    async def wrap_tool(self, run, call, next):
        run.record(Counted())
        return ToolResult(f"call {run.view(Count).total}")


def test_a_layer_remembers_through_events_of_its_own(workspace):
    model = ScriptedModel(call("read_file", path="a"), "Done.", call("read_file", path="a"), "Done.")
    result = Agent(model, workspace=workspace, layers=[Counter()]).run_sync("Go.")
    agent = Agent(model, workspace=workspace, layers=[Counter()])
    agent.resume_sync(result.id, "Again.")
    assert [result.text for result in model.results] == ["call 1", "call 2"]
    assert [type(event) for event in events_of(agent, result.id, "counted")] == [Counted, Counted]


def test_the_scripted_model_is_strict():
    with pytest.raises(AssertionError, match="1 unused"), ScriptedModel("One.", "Two.") as model:
        Agent(model).run_sync("Go.")
    with pytest.raises(RunFailed, match="no reply for request 1"):
        Agent(ScriptedModel()).run_sync("Go.")


@pytest.mark.parametrize("input", [{"note\ud800": 1}, {"note": ["\udc80"]}, {"note": 'sk-"quoted"-\\-0123456789-é'}])
def test_a_run_holds_just_what_its_journal_does_however_an_event_had_to_be_scrubbed(input, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", 'sk-"quoted"-\\-0123456789-é')
    heard, agent = [], Agent(ScriptedModel(call("absent", **input), "Done."))
    result = agent.run_sync("Go.", on_event=heard.append)
    [live], [stored] = (
        [it for it in events if it.type == "replied"][:1] for events in (heard, agent.journal.read(result.id))
    )
    assert live.reply.calls == stored.reply.calls and live.reply.calls[0].input != input
