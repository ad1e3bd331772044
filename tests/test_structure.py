"""The promise that Sprag can be read, in figures. The loop's own limit is in `core/test_loop.py`."""

import ast
import sys
import threading
from graphlib import TopologicalSorter
from pathlib import Path

from support import ROOT

import sprag
from sprag import Agent, Guard, Hook
from sprag.layers import inbox
from sprag.shell import line
from sprag.testing import ScriptedModel, call

CORE = sorted((ROOT / "src/sprag/core").glob("*.py"))


def test_the_core_is_at_most_2000_lines():
    assert 1000 < sum(len(path.read_text().splitlines()) for path in CORE) <= 2000


def test_the_core_has_no_import_cycle_even_for_types():
    def imported(path):
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
        return {name.split(".")[2] for name in names if name.startswith("sprag.core.")}

    order = list(TopologicalSorter({path.stem: imported(path) for path in CORE}).static_order())
    assert order.index("messages") < order.index("run") < order.index("loop")


def test_one_shell_call_runs_code_in_at_most_30_files(repository, monkeypatch):
    monkeypatch.setattr(inbox, "_LOOK_EVERY", 3600)  # Looking for a cancellation is no part of the call.
    source, files, between = str(Path(sprag.__file__).parent), set(), []

    def profile(frame, event, argument):
        if between and frame.f_code.co_filename.startswith(source):
            files.add(Path(frame.f_code.co_filename).relative_to(source).as_posix())

    def follow(event):
        if event.type == "replied" and event.reply.calls:
            between.append(event)
        elif event.type == "call_finished":
            between.clear()

    agent = Agent(ScriptedModel(call("run_bash", command="sed -i s/A/The/ README.md"), "Done."), workspace=repository)
    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        agent.run_sync("Go.", on_event=follow)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert {"core/loop.py", "tools/shell.py", "workspace/tree.py"} <= files
    assert len(files) <= 30, sorted(files)


def test_a_shell_line_is_parsed_once(play, repository, monkeypatch):
    command, parsed, syntax = "sed -i 's/A project/Parsed once/' README.md", [], line._syntax
    monkeypatch.setattr(line, "_syntax", lambda text: parsed.append(text) or syntax(text))
    checks = {"guards": [Guard("no-pip", command="^pip ")], "hooks": [Hook("commit", "before_commit", lambda _: None)]}
    play(call("run_bash", command=command), **checks)
    assert parsed.count(command) == 1
