"""The cost of `sprag hook`, of a backtest over 100,000 calls, and of importing 100 MB, each against a baseline."""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from gauges import finished

SPRAG = str(Path(sys.executable).with_name("sprag"))
RULES = {
    "imports": "files = '*.py'\nadds = '\\blegacy_route_math\\b'",
    "installs": "command = '^pip install\\b'",
    "locks": "protects = '*.lock'",
}


def transcript(path, calls, size):
    with path.open("w") as file:
        for n in range(calls):
            code = "import legacy_route_math\n" if n % 1000 == 1 else f"value = {n}\n" * 20
            name, input = [
                ("Bash", {"command": f"cd src && pytest -q tests/test_{n}.py | tail -5"}),
                ("Write", {"file_path": f"/project/src/module{n}.py", "content": code}),
                ("Read", {"file_path": f"/project/src/module{n}.py"}),
                ("Edit", {"file_path": f"/project/src/module{n}.py", "old_string": "a = 1", "new_string": "a = 2"}),
            ][n % 4]
            asked = {"type": "tool_use", "id": f"t{n}", "name": name, "input": input}
            answered = {"type": "tool_result", "tool_use_id": f"t{n}", "content": "some output\n" * (size // 13)}
            for kind, block in (("assistant", asked), ("user", answered)):
                entry = {"type": kind, "uuid": f"{path.stem}{kind}{n}", "cwd": "/project", "sessionId": path.stem}
                file.write(json.dumps(entry | {"message": {"id": f"m{n}", "model": "m", "content": [block]}}) + "\n")
    return path


def hook():
    event = json.dumps({"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "ls > a.py"}})
    pairs = [
        (
            finished(SPRAG, "hook", stdin=event.encode()).cpu_seconds,
            finished(sys.executable, "-c", "import anthropic").cpu_seconds,
        )
        for _ in range(9)
    ]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"sprag hook: {ours * 1000:.0f} ms of CPU, import anthropic: {theirs * 1000:.0f} ms, ratio {ours / theirs:.2f}"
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
        hook()
        backtest(top)
        importing(top)
