"""The tasks are fair: each can be done, and no check passes unless it has been. The models here are scripted."""

import asyncio
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support.server import use

from benchmarks.tasks.minimal_loop import minimal_agent
from sprag.project import Project
from sprag.ratchet.cases import load_cases
from sprag.ratchet.evaluate import Evaluator
from sprag.ratchet.records import trial_journal
from sprag.ratchet.trials import Arm, CostLimit, TrialRunner
from sprag.testing import ScriptedModel, call

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PROJECT = Project(BENCHMARKS / "tasks/project", BENCHMARKS / "tasks/project")
SOLUTIONS = {
    "score-append": "echo eggs >> shopping.txt",
    "score-ask": "echo heron",
    "score-copy": "cp -r templates templates_old",
    "score-count": "wc -w < poem.txt > words.txt",
    "score-create": "echo 'Good morning' > greeting.txt",
    "score-delete": "rm logs/*.log",
    "score-edit": "sed -i.bak s/1.2.0/1.3.0/ package.json",
    "score-filter": "grep ERROR app.log > errors.txt",
    "score-find": "rm second.txt",
    "score-fix": "sed -i.bak s/heigth/height/ area.py",
    "score-move": "mv old_report.txt report.txt",
    "score-script": "echo 'for n in range(1, 5): print(n * n)' > squares.py",
    "tune-append": "echo requests >> requirements.txt",
    "tune-ask": "bash ticket.sh",
    "tune-copy": "cp config.ini config.bak",
    "tune-count": "wc -l < visitors.txt > count.txt",
    "tune-create": "mkdir docs; echo 'renew passport' > docs/todo.txt",
    "tune-delete": "rm *.tmp",
    "tune-edit": "sed -i.bak s/8000/9090/ server.ini",
    "tune-filter": "sort names.txt > sorted.txt",
    "tune-find": "sed -i.bak s/recieve/receive/ letter.txt",
    "tune-fix": "echo 'import math; print(math.sqrt(169))' > root.py",
    "tune-move": "mv minutes.txt archive",
    "tune-script": "echo 'print(sum(range(21)))' > total.py",
}


def in_the_minimal_loop(id, model, trials):
    evaluator = Evaluator(PROJECT, TrialRunner(trial_journal(), CostLimit(1)), trials, jobs=1)
    arm = Arm(model, make_agent=partial(minimal_agent, steps=3))
    return asyncio.run(evaluator.evaluate([load_cases(PROJECT)[id]], arm))


@pytest.mark.parametrize("id", load_cases(PROJECT))
def test_a_task_passes_when_it_is_done_and_not_before(id):
    def report_the_result(request):
        return model.results[0].text

    with ScriptedModel("Done.", call("run_bash", command=SOLUTIONS[id]), report_the_result) as model:
        report = in_the_minimal_loop(id, model, trials=2)
    assert list(report["cases"][0]["runs"].values()) == ["failed, though it said it was done", "passed"]


def test_the_minimal_loop_has_two_tools_the_projects_instructions_and_a_step_cap():
    write = call("write_file", path="new/note.txt", content="kept")
    with ScriptedModel(write, call("run_bash", command="cat new/note.txt"), call("read_file", path="x")) as model:
        report = in_the_minimal_loop("tune-create", model, trials=1)
    assert list(report["cases"][0]["runs"].values()) == ["stopped"]
    assert [result.text for result in model.results] == ["Wrote new/note.txt\n\n[exit code 0]", "kept\n[exit code 0]"]
    assert [tool.name for tool in model.requests[0].tools] == ["run_bash", "write_file"]
    assert model.requests[0].system == (PROJECT.root / "AGENTS.md").read_text()


def test_one_flag_runs_all_three_harnesses_on_a_hosted_protocol(server):
    def do_one_task(body):
        if "tool_result" in str(body) or "total.py" not in str(body["messages"]):
            return "Done."
        return use("run_bash", command=SOLUTIONS["tune-script"])

    server.otherwise = do_one_task
    flags = ["--model", "anthropic:claude-sonnet-5-6", "--half", "tune", "--trials", "1"]
    done = subprocess.run([sys.executable, BENCHMARKS / "same_model.py", *flags], capture_output=True, text=True)
    counts = [re.findall(r"(\d+) of 12", row) for row in done.stdout.splitlines()[2:]]
    assert counts == [["1", "11"]] * 3, done.stderr
    assert sum("<!-- sprag:" in str(request["system"]) for request in server.requests) == 13


def test_the_learned_rules_hold(sprag):
    shutil.copytree(BENCHMARKS / "tasks/learned", ".", dirs_exist_ok=True)
    done = sprag("check")
    assert (done.returncode, "✓ stay-in-the-folder: incident" in done.stdout) == (0, True)
