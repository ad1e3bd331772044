import json

from sprag import ToolResult, events
from sprag.core.events import decode
from sprag.testing import call


def test_a_result_keeps_its_parts_and_its_json_has_the_whole_text_once():
    result = ToolResult("output").adding("For the model.", model_only=True)
    stored = events.CallFinished(call_id="c", name="t", result=result).model_dump_json()
    assert (json.loads(stored)["result"]["text"], stored.count("output")) == ("output\n\nFor the model.", 1)
    assert decode(stored).result == result


def test_details_do_not_depend_on_what_a_command_prints(play):
    steps = [call("run_bash", command=command) for command in ("echo '[exit code 9]'", "exit 3", "git push")]
    results = play(steps, person=lambda asked: False).results
    assert [(result.exit_code, result.denied) for result in results] == [(0, False), (3, False), (None, True)]
    assert [result.output for result in results[:2]] == ["[exit code 9]", ""]
