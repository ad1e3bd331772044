"""The cost of `sprag hook` beside obey's, of a backtest and an audit of 100,000 calls, and of importing 100 MB."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gauges import finished

SPRAG = str(Path(sys.executable).with_name("sprag"))
RULES = {
    "logging": "files = '*.js'\nadds = '\\bconsole\\.log\\('",
    "installs": "command = '^pip install\\b'",
}


def transcript(path, calls, size):
    with path.open("w") as file:
        for n in range(calls):
            code = "console.log(1)\n" if n % 1000 == 1 else f"value = {n}\n" * 20
            name, input = [
                ("Bash", {"command": f"cd src && pytest -q tests/test_{n}.py | tail -5"}),
                ("Write", {"file_path": f"/project/src/module{n}.js", "content": code}),
                ("Read", {"file_path": f"/project/src/module{n}.js"}),
                ("Edit", {"file_path": f"/project/src/module{n}.js", "old_string": "a = 1", "new_string": "a = 2"}),
            ][n % 4]
            asked = {"type": "tool_use", "id": f"t{n}", "name": name, "input": input}
            answered = {"type": "tool_result", "tool_use_id": f"t{n}", "content": "some output\n" * (size // 13)}
            for kind, block in (("assistant", asked), ("user", answered)):
                entry = {"type": kind, "uuid": f"{path.stem}{kind}{n}", "cwd": "/project", "sessionId": path.stem}
                file.write(json.dumps(entry | {"message": {"id": f"m{n}", "model": "m", "content": [block]}}) + "\n")
    return path


def obey_hook(project):
    """Install obey-cli, give it the same rules, and return the command of its hook."""
    peer = Path(__file__).resolve().parent.parent / ".peers/obey"
    if not (peer / "bin/obey").exists():
        subprocess.run([sys.executable, "-m", "venv", peer], check=True)
        subprocess.run([peer / "bin/pip", "install", "--quiet", "obey-cli==0.1.1"], check=True)
    (project / "AGENTS.md").write_text("- Never use `console.log` in source files.\n- Never run `pip install`.\n")
    subprocess.run(["git", "init", "--quiet"], check=True)
    for command in (["extract"], ["enforce", "--targets", "claude"]):
        subprocess.run([peer / "bin/obey", *command], check=True, capture_output=True)
    return [str(peer / "bin/python"), ".obey/hooks/obey_hook.py", "claude"]


def hook(project):
    commands = {"sprag": [SPRAG, "hook"], "obey": obey_hook(project)}
    calls = {
        "an ordinary command": ("Bash", {"command": "pytest -q tests 2>&1 | tail -5"}),
        "a command that writes": ("Bash", {"command": "ls > a.js"}),
        "a file tool": ("Write", {"file_path": str(project / "a.js"), "content": "let a = 1\n"}),
    }
    for label, (tool, input) in calls.items():
        event = {"hook_event_name": "PreToolUse", "cwd": str(project), "tool_name": tool, "tool_input": input}
        times = {name: [] for name in commands}
        for name, command in [*commands.items()] * 21:
            began = time.perf_counter()
            finished(*command, stdin=json.dumps(event).encode(), env=os.environ | {"CLAUDE_PROJECT_DIR": str(project)})
            times[name].append(1000 * (time.perf_counter() - began))
        ours, theirs = map(statistics.median, times.values())
        print(f"before {label}: sprag hook {ours:.0f} ms, obey {theirs:.0f} ms, ratio {ours / theirs:.2f}")


def audit(folder):
    first, second = (finished(SPRAG, "audit", folder / "many", "--json") for _ in range(2))
    print(
        f"audit of {json.loads(first.output)['calls']:,} calls: {first.cpu_seconds:.1f} s of CPU and "
        f"{first.peak_megabytes:.0f} MB at peak; again, {second.cpu_seconds / first.cpu_seconds:.2f} of that time"
    )


def backtest(folder):
    (folder / "many").mkdir()
    for number in range(100):
        transcript(folder / "many" / f"s{number}.jsonl", 1000, 200)
    finished(SPRAG, "import", folder / "many")
    seconds, _, printed = finished(SPRAG, "backtest", "--json")
    found, baseline = json.loads(printed), finished(sys.executable, "-c", "import anthropic").cpu_seconds
    print(
        f"backtest: {found['calls']:,} calls, {len(found['hits'])} hits, "
        f"{seconds:.1f} s of CPU, {seconds / baseline:.1f} times that import"
    )


def importing(folder):
    small, large = (
        finished(SPRAG, "import", transcript(folder / f"{calls}.jsonl", calls, 10_000)) for calls in (100, 10_000)
    )
    size = (folder / "10000.jsonl").stat().st_size / 1e6
    print(
        f"import of {size:.0f} MB: {large.cpu_seconds:.0f} s, {large.peak_megabytes:.0f} MB at peak, "
        f"{large.peak_megabytes / small.peak_megabytes:.2f} times the peak for 1 MB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        top = Path(temporary).resolve()
        os.environ["SPRAG_HOME"] = str(top / "state")
        (top / "project/.sprag/rules").mkdir(parents=True)
        os.chdir(top / "project")
        for id, guard in RULES.items():
            Path(f".sprag/rules/{id}.toml").write_text(f"[guard]\n{guard}")
        hook(top / "project")
        backtest(top)
        audit(top)
        importing(top)
