"""Gives the model the user's instruction files: those down to the workspace at once, the others on arrival."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sprag.core.layer import Layer, NextModel, NextRun
from sprag.core.messages import Call, Message, Note, Reply, Request, Results, ToolResult
from sprag.core.run import Run, Setup, View
from sprag.errors import UsageError
from sprag.shell.line import parse
from sprag.util.front_matter import Document
from sprag.util.markers import without_rules
from sprag.util.paths import inside, is_dependency, matcher, read_text
from sprag.util.text import clean
from sprag.workspace.setup_files import SetupFiles, look_up

HEADING = "Instructions from {name}:"
ENDING = "(End of {name}.)"
_MOST_PATHS = 200
CHANGED = "{name} has changed, and this replaces what it said before."


class _Rules(View):
    """What is read once for each message: the globs of each file of `.claude/rules`, and the texts of imports."""

    def __init__(self) -> None:
        self.globs: dict[Path, list[str]] = {}
        self.imported: dict[Path, str] = {}


@dataclass(frozen=True)
class Memory(Layer):
    """Puts the files in the system prompt. That is frozen once the run starts, so a later change arrives as a note.

    The lines of the rules in `left_out` are not given.
    """

    left_out: Sequence[str] = ()

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.workspace is None:
            return await next(run, setup)
        files = await look_up(run, partial(self._for_everywhere, run))
        if run.history.model:
            _announce(run, files)
        return await next(run, setup.adding(*files.values()))

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if run.workspace and isinstance(latest := _last_turn(request.messages), Results):
            try:
                _announce(run, await look_up(run, partial(self._for_the_visited, run, latest)))
            except UsageError as error:
                run.notify(f"{error} Its instructions were not given to the model.")
        return await next(run, request)

    def _for_everywhere(self, run: Run, found: SetupFiles) -> dict[str, str]:
        rules = run.view(_Rules).globs = found.rules()
        for_all = [path for path, globs in rules.items() if not globs]
        return self._read(run, found, [*found.personal(), *found.down_to_the_workspace(), *for_all])

    def _for_the_visited(self, run: Run, latest: Results, found: SetupFiles) -> dict[str, str]:
        visited = {path for call, result in latest.answers for path in _visited(run, call, result)}
        below = {it for path in visited for it in (path, *path.parents) if inside(it.parent, [run.files.root])}
        nested = [path for folder in sorted(below) if folder.is_dir() for path in found.in_folder(folder)]
        rules = [path for path, globs in run.view(_Rules).globs.items() if _applies(run, path, globs, visited)]
        return self._read(run, found, [*found.down_to_the_workspace(), *nested, *rules])

    def _read(self, run: Run, found: SetupFiles, paths: Iterable[Path]) -> dict[str, str]:
        """The text to give for each file and its imports, by name. A second file with the same text is left out."""
        rules, files, seen = run.view(_Rules), dict[str, str](), set[str]()
        for path in paths:
            texts = {path: Document.read(path).body if path in rules.globs else clean(read_text(path))}
            for imported in found.imports(path, without_rules(texts[path], self.left_out)):
                # The agent may edit an imported README, and that is no new instruction.
                texts[imported] = rules.imported.setdefault(imported, clean(read_text(imported)))
            for each, whole in texts.items():
                if (text := without_rules(whole, self.left_out).strip()) and text not in seen:
                    seen.add(text)
                    name = os.path.relpath(each, run.files.root) if inside(each, [run.files.project]) else str(each)
                    files[name] = run.secrets.scrub(f"{HEADING.format(name=name)}\n{text}\n{ENDING.format(name=name)}")
        return files


def _applies(run: Run, rule: Path, globs: Sequence[str], visited: Iterable[Path]) -> bool:
    """Whether a rule is for one of these paths. Its globs start from the folder that holds `.claude`."""
    holder = next((it.parent for it in rule.parents if it.name.lower() == ".claude"), rule)
    base = holder if inside(holder, [run.files.project]) else run.files.project
    return bool(globs) and any(matcher(globs).match_files(os.path.relpath(path, base) for path in visited))


def _last_turn(messages: Sequence[Message]) -> Message | None:
    return next((message for message in reversed(messages) if not isinstance(message, Note)), None)


def _visited(run: Run, call: Call, result: ToolResult) -> list[Path]:
    """The paths inside the workspace that a call names or changed."""
    root = run.files.root
    names = [str(call.input.get("path", "")), *result.changed[:_MOST_PATHS]]
    if line := run.effect_of(call).command:
        names += [word for command in parse(line).commands for word in command.words][:_MOST_PATHS]
    paths = {Path(os.path.normpath(root / name)) for name in names if name and os.path.exists(root / name)}
    return [path for path in paths if inside(path, [root]) and not is_dependency(path.relative_to(root))]


def _announce(run: Run, files: dict[str, str]) -> None:
    history = run.history
    latest = history.standing() if files else {}
    for name, text in files.items():
        known = latest[name].text.endswith(text) if name in latest else text in history.system
        if not known:
            seen_before = name in latest or HEADING.format(name=name) in history.system
            run.tell(f"{CHANGED.format(name=name)}\n{text}" if seen_before else text, source="memory", topic=name)
