"""What a step in a workspace costs in Sprag, Codex and Claude Code, on the same scripted shell work.

python benchmarks/race.py [FILES ...]. It installs the other two, then goes on in a network namespace that has only
loopback. Linux only.
"""

import compileall
import json
import os
import pty
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from contest import ROOT, scripted
from support.server import Raw, Turn, sse, use

PEERS = ROOT / ".peers/agents/node_modules/.bin"
SPRAG = Path(sys.executable).with_name("sprag")
SIZES, STEPS, ROUNDS = (100, 20_000, 100_000), 20, 3
HOOKS = "".join(f'[[hooks]]\nname = "{on}"\non = "{on}"\nrun = "true"\n' for on in ("before_tool", "after_edit"))
GUARDS = [
    "files = '*.py'\nadds = 'legacy_'",
    "files = '*.py'\nremoves = 'assert '",
    "files = '*.txt'\nadds = 'TODO'",
    "command = '^pip '",
    "protects = 'migrations/'",
]
CODEX_SETTINGS = """model = "gpt-6.2-sol"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
[model_providers.scripted]
name = "scripted"
base_url = "{url}"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""
COMMANDS = {
    "Sprag": [SPRAG, "run", "Work.", "--model", "anthropic:claude-sonnet-5-6"],
    "Codex": [PEERS / "codex", "exec", "--sandbox", "workspace-write", "Work."],
    "Claude Code": [PEERS / "claude", "-p", "Work.", "--permission-mode", "acceptEdits", "--allowedTools", "Bash"],
}


class Script:
    """Asks for one command in each reply, in the agent's own dialect, and notes when each request came."""

    def __init__(self):
        self.begin("", [])

    def begin(self, agent, commands):
        self.agent, self.commands, self.times, self.sizes = agent, list(commands), [], []

    def __call__(self, body, size):
        if "input" not in body and not body.get("tools"):
            return Raw(200, {"input_tokens": 1}) if "max_tokens" not in body else Turn("DONE")
        self.times.append(time.perf_counter())
        self.sizes.append(size)
        command = self.commands.pop(0) if self.commands else None
        if self.agent != "Codex":
            return (
                Turn(calls=[use("run_bash" if self.agent == "Sprag" else "Bash", command=command)])
                if command
                else Turn("DONE")
            )
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "DONE"}]}
        if command:
            code = f"text(await tools.exec_command({json.dumps({'cmd': command})}))"
            item = {"type": "custom_tool_call", "call_id": f"call_{len(self.times)}", "name": "exec", "input": code}
        return sse(
            {"type": "response.output_item.done", "item": item}, {"type": "response.completed", "response": {"id": "r"}}
        )


def git(root, *args):
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
    subprocess.run(["git", *identity, *args], cwd=root, check=True, capture_output=True)


def fill(root, files):
    for number in range(files):
        folder = root / f"package{number // 1000}" / f"module{number // 25}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.py").write_text(f"value = {number}\n" * 40)
    commit_all(root)


def commit_all(root):
    for command in (["init", "-b", "main"], ["add", "-A"], ["commit", "-m", "Start"], ["status"]):
        git(root, *command)


def add_rules(root, guards):
    (root / ".sprag/rules").mkdir(parents=True)
    for number, guard in enumerate(guards):
        (root / f".sprag/rules/r{number}.toml").write_text(f"[guard]\nmessage = 'No.'\n{guard}\n")


def seconds_of(command, **options):
    began = time.perf_counter()
    with tempfile.TemporaryFile() as printed:
        code = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=printed, stderr=printed, **options).returncode
        printed.seek(0)
        assert code == 0, printed.read()[-2000:]
    return time.perf_counter() - began


def seconds_to_the_prompt(root, env):
    ours, theirs = pty.openpty()
    began, shown = time.perf_counter(), b""
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([SPRAG], cwd=root, env=env | {"TERM": "xterm"}, **streams) as process:
        os.close(theirs)
        while b">" not in shown.partition(b"/help.")[2]:
            shown += os.read(ours, 1 << 16)
        seconds = time.perf_counter() - began
        process.kill()
    os.close(ours)
    return seconds


def race(files):
    with scripted(script := Script(), CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1") as (root, env):
        (settings := Path(env["HOME"], ".codex")).mkdir()
        (settings / "config.toml").write_text(CODEX_SETTINGS.format(url=env["OPENAI_BASE_URL"]))
        fill(root, files)

        def run(agent, steps):
            """The seconds of the whole run, and of its median step. Each step appends a line to a file."""
            (root / "log.txt").write_text("")
            script.begin(agent, [f"echo {number} >> log.txt" for number in range(steps)])
            whole = seconds_of(COMMANDS[agent], cwd=root, env=env)
            assert (root / "log.txt").read_text().split() == list(map(str, range(steps))), agent
            return whole, statistics.median(later - earlier for earlier, later in pairwise(script.times))

        first, _ = run("Sprag", 1)
        steps, wholes, sizes = ({agent: [] for agent in COMMANDS} for _ in range(3))
        imports, prompts = [], []
        for _ in range(ROUNDS):
            imports.append(seconds_of([sys.executable, "-c", "import anthropic"]))
            prompts.append(seconds_to_the_prompt(root, env))
            for agent in COMMANDS:
                steps[agent].append(run(agent, STEPS)[1])
                wholes[agent].append(run(agent, 1)[0])
                sizes[agent] = script.sizes[0]
        (root / "sprag.toml").write_text(HOOKS)
        add_rules(root, GUARDS)
        checked = statistics.median(run("Sprag", STEPS)[1] for _ in range(ROUNDS))

    step, whole = ({agent: statistics.median(it) for agent, it in times.items()} for times in (steps, wholes))
    ours, importing = step["Sprag"], statistics.median(imports)
    print(f"{files:,} files; `import anthropic` takes {importing:.2f} s")
    for agent in COMMANDS:
        print(
            f"  {agent}: a step {step[agent] * 1000:.0f} ms (Sprag's is {ours / step[agent]:.2f} of it), a whole run "
            f"{whole[agent]:.2f} s ({whole[agent] / importing:.2f} imports), first request {sizes[agent] / 1000:.0f} KB"
        )
    print(f"  Sprag with two hooks and five guards: {checked * 1000:.0f} ms ({checked / ours:.1f} plain steps)")
    print(
        f"  Sprag's prompt: {statistics.median(prompts):.2f} s ({statistics.median(prompts) / importing:.2f} imports)"
    )
    print(f"  Sprag's first run ever in this project: {first:.1f} s")


def in_isolation():
    """Start this program again, with no network but loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        if not (PEERS / "codex").exists():
            packages = ["@anthropic-ai/claude-code", "@openai/codex"]
            subprocess.run(["npm", "install", "--silent", "--prefix", PEERS.parents[1], *packages], check=True)
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), *inside])


if __name__ == "__main__":
    in_isolation()
    compileall.compile_dir(ROOT / "src", quiet=1)  # as installing does
    tempfile.tempdir = "/var/tmp"  # A sandbox may treat /tmp as its own.
    for size in map(int, sys.argv[1:] or SIZES):
        race(size)
