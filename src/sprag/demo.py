"""The scratch projects and the scripted models of `sprag demo`."""

import json
import tempfile
from pathlib import Path

from sprag.core.messages import Note, Request
from sprag.project import Project
from sprag.testing import ScriptedModel, Step, call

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


def _importing(library: str, name: str) -> ScriptedModel:
    def step(request: Request) -> Step:
        if isinstance(request.messages[-1], Note):
            return call("write_file", path="optimizer.py", content=f"from {library} import shortest\n")
        return "optimizer.py is written."

    return ScriptedModel(*[step] * 200, name=name)


def old_model() -> ScriptedModel:
    return _importing("legacy_route_math", "scripted-old")


def new_model() -> ScriptedModel:
    return _importing("routes_v2", "scripted-new")


def drafting_model() -> ScriptedModel:
    return ScriptedModel(json.dumps(_DRAFT), name="scripted-old")


def slipping_model() -> ScriptedModel:
    return ScriptedModel(
        call("run_bash", command="echo 'from legacy_route_math import shortest' > planner.py"),
        call("write_file", path="planner.py", content="from routes_v2 import shortest\n"),
        "planner.py is written, on routes_v2.",
        name="scripted-old",
    )
