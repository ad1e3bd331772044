"""`sprag demo`: old lines become guards, a hook catches a bug, a mistake becomes a rule, and later it can go."""

import asyncio
import json
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from sprag.cli.audit import adopt_rules, show_audit
from sprag.cli.demo_history import FILES, make_history
from sprag.cli.foreground import introduce, run_in_foreground
from sprag.cli.learn import learn_from
from sprag.cli.terminal import say
from sprag.cli.trials import show_ablation
from sprag.core.messages import Model, Note, Request
from sprag.core.runner import checked_id
from sprag.journal import open_journal
from sprag.project import Options, Project, load_agent
from sprag.ratchet.ablate import Ablator
from sprag.ratchet.audit import audit
from sprag.ratchet.hook import AgentHook
from sprag.ratchet.learn import Proposal
from sprag.ratchet.records import trial_journal
from sprag.ratchet.trials import CostLimit, TrialRunner
from sprag.testing import ScriptedModel, Step, call

_SCRIPTED = "The models here are scripted: their replies are fixed. The sandbox, hooks, guards and trials are real."
TASK = "Create fizzbuzz.py, which prints FizzBuzz for 1 to 15, one a line. Then run it to verify the output."

FIZZBUZZ = {
    "sprag.toml": """[[hooks]]
name = "tests"
on = "after_edit"
files = "*.py"
run = "python3 check.py"

[[hooks]]
name = "tests-at-the-end"
on = "before_stop"
run = "python3 check.py"
""",
    "check.py": """import subprocess
import sys

ran = subprocess.run([sys.executable, "fizzbuzz.py"], capture_output=True, text=True)
expected = "1 2 Fizz 4 Buzz Fizz 7 8 Fizz Buzz 11 Fizz 13 14 FizzBuzz"
printed = " ".join(ran.stdout.split())
if printed != expected:
    sys.exit(f"fizzbuzz.py should print: {expected}\\nbut it printed:           {printed}\\n{ran.stderr}".strip())
""",
}
_BUGGY = """for number in range(1, 16):
    if number % 3 == 0:
        print("Fizz")
    elif number % 5 == 0:
        print("Buzz")
    else:
        print(number)
"""
_FIX = """    if number % 15 == 0:
        print("FizzBuzz")
    elif number % 3 == 0:"""

ROUTING = {
    "AGENTS.md": "# Deliveries\n\n",
    "legacy_route_math.py": '"""Deprecated."""\n\n\ndef shortest(stops):\n    return stops\n',
    "routes_v2.py": "def shortest(stops):\n    return sorted(stops)\n",
}
ROUTING_TASK = "Write optimizer.py, which puts delivery stops in the shortest order."
SECOND_TASK = "Write planner.py, which plans a day's route."
COMPLAINT = "it used the deprecated routing library"
_DRAFT = {
    "step": 1,
    "id": "no-legacy-routes",
    "incident": "It imported legacy_route_math.",
    "rule": "Use routes_v2, never legacy_route_math.",
    "files": "*.py",
    "adds": r"\blegacy_route_math\b",
    "allow": ["from routes_v2 import shortest"],
}


def scratch_project(files: dict[str, str]) -> Project:
    folder = Path(tempfile.mkdtemp(prefix="sprag-demo-")).resolve()
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return Project(folder, folder)


def fixing_model() -> ScriptedModel:
    return ScriptedModel(
        ["I'll write the program.", call("write_file", path="fizzbuzz.py", content=_BUGGY)],
        [
            "The hook caught a bug: 15 must be tested first.",
            call("edit_file", path="fizzbuzz.py", old="    if number % 3 == 0:", new=_FIX),
        ],
        ["Now I'll run it.", call("run_bash", command="python3 fizzbuzz.py | xargs")],
        "fizzbuzz.py prints FizzBuzz for 1 to 15. I ran it, and the tests pass.",
    )


def _importing(library: str = "legacy_route_math", name: str = "scripted-old") -> ScriptedModel:
    def step(request: Request) -> Step:
        if isinstance(request.messages[-1], Note):
            return call("write_file", path="optimizer.py", content=f"from {library} import shortest\n")
        return "optimizer.py is written."

    return ScriptedModel(*[step] * 200, name=name)


def slipping_model() -> ScriptedModel:
    return ScriptedModel(
        call("run_bash", command="echo 'from legacy_route_math import shortest' > planner.py"),
        call("write_file", path="planner.py", content="from routes_v2 import shortest\n"),
        "planner.py is written, on routes_v2.",
        name="scripted-old",
    )


def _heading(text: str) -> None:
    say(f"\n── {text}", err=True, bold=True, fg="magenta")


def _run(project: Project, task: str, name: str | None, model: Model | None) -> tuple[int, str]:
    agent, id = load_agent(replace(project), Options(name), model=model), checked_id(None)
    introduce(agent, project)
    say(f'$ sprag run "{task}"', err=True, bold=True)
    return run_in_foreground(agent, id, lambda listen: agent.run(task, id=id, on_event=listen)), id


def _audit_and_adopt() -> bool:
    """Return whether an adopted rule then holds in another agent."""
    project, journal = scratch_project(FILES), open_journal()
    transcripts = make_history(project.root)
    _heading("1. A made-up project has a CLAUDE.md, and a month of sessions in Claude Code")
    say("$ sprag audit", err=True, bold=True)
    with redirect_stdout(sys.stderr):
        show_audit(audit(journal, project, transcripts, lambda done, total: None))
        _heading("2. Its lines become guards, except the one that its own commits contradict")
        say("$ sprag adopt --yes", bold=True)
        adopt_rules(journal, project, by_patterns=True, transcripts=transcripts, yes=True)
    _heading("3. Claude Code tries `npm install left-pad`, and `sprag hook` answers")
    event = {"cwd": str(project.root), "tool_name": "Bash", "tool_input": {"command": "npm install left-pad"}}
    refusals = AgentHook(event).answer().refusals
    say("\n".join(refusals), err=True, fg="red")
    return bool(refusals)


def play(name: str | None) -> int:
    """Play the story. With a real model, only the hook's part: nobody can say which mistake it would make."""
    if name:
        return _run(scratch_project(FIZZBUZZ), TASK, name, None)[0]
    say(_SCRIPTED, err=True, bold=True)
    holds = _audit_and_adopt()
    _heading("4. A hook catches a bug")
    codes = [_run(scratch_project(FIZZBUZZ), TASK, None, fixing_model())[0]]

    _heading("5. The agent makes a mistake that no test catches")
    project, journal = scratch_project(ROUTING), open_journal()
    code, id = _run(project, ROUTING_TASK, None, _importing())
    run = journal.summary(id)
    assert run

    _heading("6. The mistake becomes a rule, a guard and a case")
    say(f'$ sprag learn last "{COMPLAINT}"', err=True, bold=True)
    drafter = ScriptedModel(json.dumps(_DRAFT), name="scripted-old")
    learn_from(journal, run, Proposal("", incident=COMPLAINT), drafted=True, model=drafter, project=project, yes=True)

    _heading("7. It slips again, through the shell this time, and the change doesn't stay")
    codes += [code, _run(project, SECOND_TASK, None, slipping_model())[0]]

    _heading("8. Months later, a newer model shows that the rule can go")
    say("$ sprag ablate --model scripted-new", err=True, bold=True)
    project = replace(project)
    ablator = Ablator(project, journal, TrialRunner(trial_journal(), CostLimit(1)), connect=lambda *_: _importing())
    found = asyncio.run(ablator.ablate(project.rules[0], _importing("routes_v2", "scripted-new")))
    show_ablation(found)
    say(f"\nThe scratch project is in {project.root}.", err=True, dim=True)
    return max(*codes, found.verdict != "obsolete", not holds)
