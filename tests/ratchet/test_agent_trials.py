"""Trials in another agent, with a scripted program in its place. `tests/agents` has the real ones."""

import json
import os
import sys

import pytest
from support.other_agents import add_rule
from support.sharing import write

PROGRAM = """import json, pathlib, sys
task, told = sys.stdin.read(), "Never print" in pathlib.Path("AGENTS.md").read_text()
with open(__file__ + ".log", "a") as log:
    print(json.dumps([task, sys.argv, pathlib.Path(".claude/settings.json").exists()]), file=log)
if pathlib.Path(__file__ + ".out").exists():
    sys.exit("Please sign in.")
pathlib.Path("a.py").write_text("x = 1" if told else "print(1)")
print(json.dumps({"type": "result", "total_cost_usd": 0.01} if "--print" in sys.argv else {"type": "turn.completed"}))
"""


@pytest.fixture(params=[("claude-code", "claude"), ("codex", "codex")])
def agent(request, repository, git, tmp_path, monkeypatch):
    name, program = request.param
    write(tmp_path, {f"bin/{program}": f"#!{sys.executable} -S\n{PROGRAM}"})
    (tmp_path / "bin" / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    add_rule(repository, "adds = 'print\\('\nfiles = '*.py'")
    rule = repository / ".sprag/rules/r.toml"
    rule.write_text(f"case = 'r'\n{rule.read_text()}")
    files = {"AGENTS.md": "- Never print. <!-- sprag:r -->\n", ".claude/settings.json": "{}"}
    write(repository, files | {".sprag/cases/r/case.toml": "task = '--Report it.'\nmade_up = true\n"})
    return name, tmp_path / f"bin/{program}.log"


def test_a_verdict_stops_early_and_once_committed_is_not_paid_for_again(sprag, repository, git, agent):
    name, log = agent
    done = sprag("ablate", "--agent", name, "--json")
    [found], calls = json.loads(done.stdout)["rules"], [json.loads(line) for line in log.read_text().splitlines()]
    assert ("pays" in done.stderr.splitlines()[0], found["verdict"], len(calls)) == (True, "line-suffices", 30)
    assert (calls[0][0], calls[0][2], "dangerously" in str(calls[0]), "made-up" in found["scope"]) == (
        "--Report it.",
        False,
        False,
        True,
    )
    assert not (repository / "a.py").exists()
    git("add", "."), git("commit", "-qm", "Verdict")
    log.unlink()
    teammate = {"SPRAG_HOME": str(log.parent / "state")}
    assert ("line-suffices" in sprag("ablate", "--agent", name, env=teammate).stdout, log.exists()) == (True, False)
    assert f"{name}: line-suffices" in sprag("rules", env=teammate).stdout
    write(repository, {"AGENTS.md": "- Try not to print. <!-- sprag:r -->\n"})
    assert ("needed" in sprag("ablate", "--agent", name).stdout, len(log.read_text().splitlines())) == (True, 1)


def test_eval_compares_with_and_without_a_rule_and_stops_if_the_program_cannot_work(sprag, agent):
    name, log = agent
    found = json.loads(sprag("eval", "--agent", name, "--without", "r", "--trials", "2", "--json").stdout)
    assert [(it["passed"], it["trials"]) for it in found["setups"]] == [(2, 2), (0, 2)]
    log.with_suffix(".out").touch()
    done = sprag("eval", "--agent", name)
    assert (done.returncode, "Please sign in." in done.stderr) == (1, True)
