"""A command that fails, or quietly does nothing, is answered with what would mend it."""

import pytest

from sprag import Agent, Hook
from sprag.testing import ScriptedModel, call


@pytest.fixture(autouse=True)
def files(workspace):
    for name, text in {"job.py": "print(1)\n", "a b.sh": "echo 1\n", "data/app.ini": "[app]\nport = 80\n"}.items():
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).write_text(text)


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("./job.py", "python3 ./job.py"),
        ("job.py", "python3 job.py"),
        ("'./a b.sh'", "bash './a b.sh'"),
        ("echo x > docs/new/a.txt", "mkdir -p docs/new &&"),
        ("touch ./docs/a.txt", "mkdir -p ./docs &&"),
        ("cp job.py old/job.py", "mkdir -p old &&"),
        ("mv job.py old/job.py", "mkdir -p old &&"),
    ],
)
def test_a_slip_gets_its_remedy_and_the_sandbox_is_not_blamed(tier, bash, command, advice):
    text = bash(command).text
    assert (advice in text, "sandbox" in text) == (True, False)


@pytest.mark.parametrize(
    "command", ["./missing.py", "./bin/tool", "cat < docs/a.txt", "mv docs/a.txt b", "cd data && job.py", "echo > /x/y"]
)
def test_no_remedy_is_offered_that_would_not_help(bash, command):
    result = bash(command)
    assert (result.is_error, "mkdir" in result.text, "Call run_bash" in result.text) == (True, False, False)


def test_a_sed_that_matched_nothing_says_so_with_the_nearest_text(bash):
    missed, hit = (bash(f"sed -i.bak 's/{old}/port = 90/' data/app.ini").text for old in ("port=80", "port = 80"))
    assert "left data/app.ini exactly as it was. The nearest text is at line 2:\nport = 80" in missed
    assert ("as it was" in hit, "Changed data/app.ini" in hit) == (False, True)


def test_the_nearest_text_never_comes_from_a_file_that_the_sandbox_hides(bash, tmp_path):
    (tmp_path / "private.txt").write_text("pin = 4711\n")
    assert "4711" not in bash("sed -i.bak 's/pin=1/x/' ../private.txt; true").text


def test_a_command_says_which_files_it_changed(bash):
    assert bash("mv job.py task.py; echo >> data/app.ini").text.endswith(
        "[exit code 0]\nCreated task.py. Changed data/app.ini. Deleted job.py."
    )


@pytest.mark.parametrize(
    ("path", "meant"), [("/home/user/data/app.ini", "./data/app.ini"), ("/home/user/new.txt", "./new.txt")]
)
def test_an_invented_path_is_answered_with_the_one_that_it_may_have_meant(play, path, meant):
    assert play(call("read_file", path=path)).results[0].text.endswith(f"such as {meant}")


@pytest.mark.parametrize(
    "answer",
    [
        'To see it, I used:\n\n```\nread_file("a.py")\n```\n\nIt sets x to 1.',
        'The call that failed was:\n```json\n{"name": "write_file", "arguments": {"path": "a"}}\n```',
        'I called read_file("a.py") and it sets x to 1.',
        'read_file("a.py") returned three lines.',
        'Let me explain: I ran `run_bash("ls")` first.',
        'The log says:\n\n> run_bash("make")\n\nThat was yesterday.',
        'The parser looks for "<tool_call>" in each reply.',
        'A model may write this:\n\n    <tool_call>{"name": "run_bash"}</tool_call>\n\nWe reject it.',
    ],
)
def test_an_answer_may_quote_a_call(workspace, answer):
    assert Agent(ScriptedModel(answer), workspace=workspace).run_sync("Go.").output == answer


@pytest.mark.parametrize(
    "attempt",
    [
        '```\nread_file("a.py")\n```',
        '`run_bash("ls")`',
        'Let me look.\n\n```python\nread_file("a.py")\n```\nThat will show it.',
        "I'll run `run_bash(command='ls')` now.",
        'The file is next.\nwrite_file("a.py", "x = f(1) + 2\ny = 2")',
        '{\n  "name": "look",\n  "arguments": {}\n}',
    ],
)
def test_a_call_that_is_bare_or_announced_is_no_answer(play, workspace, attempt):
    assert "You wrote a tool call as text" in play(attempt).notes[-1]
    assert Agent(ScriptedModel(attempt), workspace=workspace, without=["hints"]).run_sync("Go.").output == attempt


def test_without_hints_a_slip_gets_no_remedy_and_the_sandbox_is_still_not_blamed(bash):
    text = bash("./job.py", without=["hints"]).text
    assert ("python3" in text, "sandbox" in text) == (False, False)


def test_a_hook_is_given_no_advice_that_is_meant_for_the_model(bash):
    assert "Call run_bash" not in bash("true", hooks=[Hook("gate", "before_tool", "./job.py")]).text
