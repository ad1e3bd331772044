"""`sprag demo`: a scratch project, and a scripted model that makes a mistake in it."""

import tempfile
from pathlib import Path

from sprag.project import Project
from sprag.testing import ScriptedModel, call

TASK = "Create fizzbuzz.py, which prints FizzBuzz for 1 to 15, one a line. Then run it to verify the output."

_FILES = {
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


def scratch_project() -> Project:
    folder = Path(tempfile.mkdtemp(prefix="sprag-demo-")).resolve()
    for name, text in _FILES.items():
        (folder / name).write_text(text)
    return Project(folder, folder)


def scripted_model() -> ScriptedModel:
    return ScriptedModel(
        ["I'll write the program.", call("write_file", path="fizzbuzz.py", content=_BUGGY)],
        [
            "The hook caught a bug: 15 must be tested first.",
            call("edit_file", path="fizzbuzz.py", old="    if number % 3 == 0:", new=_FIX),
        ],
        ["Now I'll run it.", call("run_bash", command="python3 fizzbuzz.py | xargs")],
        "fizzbuzz.py prints FizzBuzz for 1 to 15. I ran it, and the tests pass.",
    )
