"""Trajectories, and with `make test-harbor`, what Harbor itself makes of them and of the adapter."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT
from support.server import Raw, use
from support.sharing import write

from sprag import Agent, Flow, workflow
from sprag.testing import ScriptedModel

HARBOR = ROOT / ".peers/harbor/bin"


@pytest.fixture
def exported(server, sprag, workspace):
    """The trajectories of a run with a subagent, a hook and a retry, and of a workflow."""
    (workspace / "sprag.toml").write_text('[[hooks]]\nname = "made"\non = "before_stop"\nrun = "test -f a"\n')
    busy = Raw(529, {"error": {"message": "Overloaded."}})
    server.script(use("delegate", task="Write a."), use("run_bash", command="touch a"), "Written.", busy, "Done.")
    assert sprag("run", "Work.", "--id", "run").returncode == 0

    @workflow
    async def flow(flow: Flow, task: str) -> str:
        return await flow.run("one", Agent(ScriptedModel("Yes.")), task)

    flow.run_sync("Flow.", id="flow")
    return [json.loads(sprag("show", name, "--atif").stdout) for name in ("run", "flow")]


def test_a_trajectory_holds_its_subagents_its_checks_and_every_token(exported):
    run, flow = exported
    [child] = run["subagent_trajectories"]
    assert [step["source"] for step in run["steps"]] == ["user", "system", "agent", "agent", "agent"]
    [result] = run["steps"][2]["observation"]["results"]
    assert result["source_call_id"] == run["steps"][2]["tool_calls"][0]["tool_call_id"]
    assert result["subagent_trajectory_ref"] == [{"trajectory_id": child["trajectory_id"]}]
    assert (result["content"].startswith("Written."), child["steps"][-1]["message"]) == (True, "Written.")
    assert [(it["name"], it["outcome"]) for it in run["steps"][-1]["extra"]["checks"]] == [("made", "passed")]
    counted = [step["metrics"]["prompt_tokens"] for step in run["steps"] + child["steps"] if "metrics" in step]
    assert sum(counted) == run["final_metrics"]["total_prompt_tokens"] > 0
    assert flow["subagent_trajectories"][0]["steps"][-1]["message"] == "Yes."


def harbor(program, *args):
    env = os.environ | {"HARBOR_TELEMETRY": "0", "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    env["PYTHONPATH"] = f"{ROOT}/benchmarks/harbor:{ROOT}/tests/support"
    return subprocess.run([HARBOR / program, *args], env=env, capture_output=True, text=True)


def is_valid(path):
    return harbor("python", "-m", "harbor.utils.trajectory_validator", path).returncode == 0


@pytest.mark.harbor
def test_harbors_validator_accepts_them(exported, tmp_path):
    for trajectory, valid in [*((it, True) for it in exported), (exported[0] | {"unknown": 1}, False)]:
        (path := tmp_path / "trajectory.json").write_text(json.dumps(trajectory))
        assert is_valid(path) == valid


@pytest.mark.harbor
@pytest.mark.parametrize(("word", "reward"), [("hello", 1), ("goodbye", 0)])
def test_harbor_installs_and_scores_a_scripted_sprag(server, workspace, word, reward):
    check = "#!/bin/bash\n[ $(cat /app/out.txt) = hello ] && r=1 || r=0\necho $r > /logs/verifier/reward.txt\n"
    task = {
        "instruction.md": "- Put 'hello' in $PWD/out.txt.",
        "task.toml": 'version = "1.0"\n',
        "tests/test.sh": check,
    }
    write(workspace / "task", task | {"environment/Dockerfile": "FROM debian\n"})
    server.script(use("delegate", task="Write."), use("run_bash", command=f"echo {word} > out.txt"), "Yes.", "Done.")
    options = ["-a", "sprag_harbor:Sprag", "-m", "anthropic/claude-sonnet-5-6", "--ak", "reasoning_effort=low"]
    done = harbor("harbor", "run", "-p", "task", "-o", "jobs", "-e", "harbor_environment:Bubblewrap", *options)
    [trial] = (json.loads(path.read_text()) for path in workspace.glob("jobs/*/*/result.json"))
    assert trial["exception_info"] is None, done.stdout
    assert (trial["verifier_result"]["rewards"], trial["agent_result"]["cost_usd"] > 0) == ({"reward": reward}, True)
    assert ("- Put 'hello' in $PWD/out.txt." in server.last, '"effort":"low"' in server.last) == (True, True)
    assert is_valid(next(workspace.glob("jobs/*/*/agent/trajectory.json")))
