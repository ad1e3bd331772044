"""A trial in the user's own Claude Code or Codex: in a scratch copy, under that program's sandbox, on its account."""

import asyncio
import json
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from shutil import which

from sprag.checks.guard import STOP, Guard
from sprag.core.effects import Effect
from sprag.core.messages import Reply, Request
from sprag.errors import SpragError, UsageError
from sprag.project.offline_hooks import run_guard
from sprag.ratchet import agents
from sprag.ratchet.agents.base import Ending, OtherAgent, Outcome, Turn
from sprag.ratchet.commits import hits_in
from sprag.ratchet.replay import Replay
from sprag.ratchet.sessions import effects_in
from sprag.ratchet.transcripts import Round
from sprag.ratchet.trial_copy import TrialCopy
from sprag.ratchet.working_tree import WorkingTree
from sprag.util.paths import child, from_root
from sprag.util.text import as_text, clip

LONGEST_TRIAL = 900
_PAYERS = {
    "claude-code": ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"),
    "codex": ("CODEX_API_KEY",),
}


@dataclass(frozen=True)
class Program:
    """Another agent, where a trial would have a model. `model` is its own name for one; empty, its default."""

    agent: OtherAgent
    model: str = ""
    keys: Sequence[str] = ()
    context_window = None
    cheaper = None

    @classmethod
    def find(cls, name: str, model: str | None) -> "Program":
        agent = agents.named(name)
        if not which(program := agent.trial_command("", None, 1)[0]):
            raise UsageError(f"`{program}` is not on PATH, so no trial can run in {agent.title}.")
        return cls(agent, (model or "").removeprefix(f"{agent.protocol}:"))

    @property
    def name(self) -> str:
        return f"{self.agent.name}:{self.model}" if self.model else self.agent.name

    @property
    def payer(self) -> str:
        key = next((name for name in _PAYERS[self.agent.name] if os.environ.get(name)), None)
        account = f"the account of the key in {key}" if key else "the account that it is signed in to, or set up with"
        return f"These trials run in your {self.agent.title}, and {account} pays for them."

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        raise SpragError(f"{self.agent.title} runs whole trials, and gives no single replies.")

    async def window(self) -> int | None:
        return None


@dataclass(frozen=True)
class Played:
    """`fired` gives, for each guard that had its chance, whether the mistake was made."""

    ending: Ending
    said: str
    steps: int
    fired: dict[str, bool]
    has_worked: bool


async def play(
    program: Program, copy: TrialCopy, task: str, guards: Sequence[Guard], steps: int | None, dollars: float
) -> Played:
    """No guard stops the agent. They judge its calls afterwards, and all that it left changed."""
    top, base = copy.files.root, copy.project.moved(copy.project.base)
    # These could loosen its permissions, or run hooks outside its sandbox.
    for folder in from_root(top, copy.workspace):
        for name in (".claude/settings.json", ".claude/settings.local.json", ".codex"):
            if path := child(folder / Path(name).parent, Path(name).name):
                copy.files.put(path, None)
    tree = WorkingTree(base, guards)
    head, paths = tree.status()
    before = {path: tree.on_disk(path) for path in paths}
    rounds, ending = await _run(program, copy.workspace, task, steps, dollars)

    replay, fired = Replay(guards), dict[str, bool]()
    effects = [it for round in rounds for _, it, _ in effects_in(round, top, copy.project)]
    files = tree.changed_since(head, tree.status()[1], before)
    messages = tree.repository.names("log", "-z", "--format=%B", f"{head}..HEAD") if head else []
    whole = Effect(messages=messages).with_files(files)
    for effect in effects:
        for id, hits in replay.judge(effect).items():
            fired[id] = fired.get(id, False) or bool(hits)
        replay.note(effect, exact=False)
    # What a script changed has no place in the order, so it is taken to have come first.
    replay.trail.changed = {path: replay.trail.changed.get(path, 0) for path in whole.paths}
    commands = [effect for effect in effects if effect.command]
    for guard in guards:
        found = await asyncio.to_thread(_in_the_end, guard, whole, commands, replay, ending, copy)
        fired |= {} if found is None else {guard.id: fired.get(guard.id, False) or found}
    turns = [round for round in rounds if round.turn]
    said = next(("\n".join(round.texts) for round in reversed(turns) if round.texts), "")
    return Played(ending, said, len(turns), fired, bool(effects))


def _in_the_end(
    guard: Guard, whole: Effect, commands: Sequence[Effect], replay: Replay, ending: Ending, copy: TrialCopy
) -> bool | None:
    """Whether the trial's net change is the mistake, or None if it had no chance to be."""
    if guard.run:
        base = copy.project.moved(copy.project.base)
        return bool(run_guard(copy.project, guard, whole, base, copy.sandbox)) if whole.files else None
    if guard.looks_at == "trail":
        is_due = guard.waits_for_the_stop and ending.completed and guard.had_its_chance(STOP, replay.trail)
        return bool(guard.hits(STOP, replay.trail)) if is_due else None
    if any(guard.without_the_exempt(effect) is not effect for effect in commands) and guard.reads_files:
        return False
    hits = hits_in(guard, whole)
    return None if hits is None else bool(hits)


async def _run(
    program: Program, folder: Path, task: str, steps: int | None, dollars: float
) -> tuple[list[Round], Ending]:
    command, pipe = program.agent.trial_command(program.model, steps, dollars), asyncio.subprocess.PIPE
    environment = {
        name: value for name, value in os.environ.items() if name not in ("CLAUDECODE", "CLAUDE_PROJECT_DIR")
    }
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=folder,
        env=environment | program.agent.trial_environment() | {"PWD": str(folder)},
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(task.encode()), LONGEST_TRIAL)
    except TimeoutError:
        return [], Ending(False, f"it took over {LONGEST_TRIAL} s")
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
    found = list(_rows_of(output))
    endings = [ending for row in found if (ending := program.agent.ending(row))]
    trouble = f"{command[0]} exited with {process.returncode}: {clip(as_text(errors).strip(), 300)}"
    return _rounds(program.agent, found, folder), endings[-1] if endings else Ending(False, trouble)


def _rows_of(output: bytes) -> Iterator[dict[str, object]]:
    for line in output.splitlines():
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict):
                yield row


def _rounds(agent: OtherAgent, rows: Sequence[dict[str, object]], folder: Path) -> list[Round]:
    read, rounds, outcomes = agent.reader(None), list[Round](), dict[str, Outcome]()
    for entry in (entry for row in rows for entry in read(row)):
        if isinstance(entry, Outcome):
            outcomes[entry.call] = entry
        elif isinstance(entry, Turn):
            source = entry.source._replace(folder=str(folder))
            rounds.append(Round(source, datetime.now(UTC), len(rounds), results=outcomes))
            rounds[-1].add(entry)
    return rounds
