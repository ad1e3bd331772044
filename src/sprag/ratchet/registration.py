"""Registering the guards with another agent, or with git."""

import json
import re
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from sprag.errors import UsageError
from sprag.ratchet.agents.base import Moment, OtherAgent
from sprag.util.edits import in_style_of, rewrite
from sprag.util.git import Repository
from sprag.util.paths import child, place_for, read_document

# An agent may quote the whole command with a refusal, so this must not mislead when Sprag is there.
_MISSING = "Unless a rule is named next, Sprag is not on PATH, so the rules cannot be applied. Install sprag-harness."
# Where a program is missing, these agents go on in silence. Status 2 blocks, which at a stop would trap the agent.
_OR_ELSE = "command -v sprag >/dev/null || {{ echo '" + _MISSING + "' >&2; exit {status}; }}; "
_OURS = re.compile(r"sprag hook|command -v sprag .*; sprag hook")
_GIT_HOOKS = {"pre-commit": "sprag check --staged", "commit-msg": 'sprag check --message "$1"'}


def register(agent: OtherAgent, root: Path) -> Iterator[str]:
    """Add the hook to the agent's settings, and give it the skill for drafting guards."""
    paths = [_inside(root, name) for name in agent.settings]
    for path, settings in [(path, _with_hooks(agent, path)) for path in paths]:
        if path.exists() and settings == read_document(path):
            yield f"Kept {path}, which has `sprag hook` already."
        else:
            path.parent.mkdir(exist_ok=True)
            rewrite(path, partial(_in_the_same_layout, settings))
            yield f"Added `sprag hook` to {path}."
        if ".local." in path.name:
            _keep_out_of_git(root, path)
    if not (skill := _inside(root, f"{agent.skills}/sprag-adopt/SKILL.md")).exists():
        skill.parent.mkdir(parents=True, exist_ok=True)
        skill.write_bytes(files("sprag.ratchet").joinpath("skill.md").read_bytes())
        yield f'Wrote {skill}. To have {agent.title} draft guards, tell it "adopt our rules with Sprag".'
    yield f"{agent.to_accept} Whoever lacks `sprag` is told so, and their agent can change nothing until they have it."


def _inside(root: Path, name: str) -> Path:
    path = place_for(root, name)
    if not path.resolve().is_relative_to(root):
        raise UsageError(f"{path} is a link that leads out of the project, so Sprag won't write to it.")
    return path


def _with_hooks(agent: OtherAgent, path: Path) -> Any:
    settings = read_document(path) if path.exists() else {}
    try:
        for event, (moment, matcher) in agent.events.items():
            command = _command(agent, moment)
            groups = settings.setdefault("hooks", {}).setdefault(event, [])
            ours = [it for group in groups for it in group.get("hooks", []) if "sprag hook" in it.get("command", "")]
            for handler in (it for it in ours if _OURS.fullmatch(it["command"])):
                handler["command"] = command
            if not ours:
                groups.append(
                    ({"matcher": matcher} if matcher else {}) | {"hooks": [{"type": "command", "command": command}]}
                )
    except (AttributeError, TypeError):
        raise UsageError(f"{path}: `hooks` must map each event to a list. The file was not changed.") from None
    return settings


def _command(agent: OtherAgent, moment: Moment) -> str:
    if moment == "before":
        return _OR_ELSE.format(status=2) + "sprag hook"
    return "sprag hook" if agent.quotes_hooks else _OR_ELSE.format(status=1) + "sprag hook"


def _in_the_same_layout(settings: Any, before: str) -> str:
    indent = re.search(r'^([ \t]+)"', before, re.MULTILINE)
    text = json.dumps(settings, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"
    # Half of a surrogate pair can be written only as the escape that it was read from.
    return in_style_of(before, text.encode(errors="backslashreplace").decode())


def _keep_out_of_git(root: Path, path: Path) -> None:
    repository = Repository.at(root)
    if repository.folders and not repository.ask("check-ignore", "--no-index", str(path)):
        (exclude := repository.folders[-1] / "info/exclude").parent.mkdir(exist_ok=True)
        with exclude.open("a", encoding="utf-8") as file:
            file.write(f"\n/{path.relative_to(root)}\n")


def register_with_git(root: Path) -> Iterator[str]:
    """Write git's hooks. One that exists is never changed: the user is given the line to add."""
    repository = Repository.at(root)
    if not repository.folders:
        raise UsageError(f"{root} is not a git repository, so it has no hooks.")
    folder = (root / repository.ask("rev-parse", "--git-path", "hooks")).resolve()
    is_shared = not any(folder.is_relative_to(top) for top in (root, *repository.folders))
    for name, command in _GIT_HOOKS.items():
        path, entry = folder / name, command.removesuffix(' "$1"')
        if path.is_file() and command.encode() in path.read_bytes():
            yield f"Kept {path}, which has `{command}` already."
        elif path.exists() and child(root, ".pre-commit-config.yaml"):
            yield f"Kept {path}. In .pre-commit-config.yaml, add a local hook that runs: {entry}"
        elif path.exists() or is_shared:
            why = ", since other projects share it" if is_shared else ""
            yield f"Left {path} alone{why}. Add this line to it: {command}"
        else:
            folder.mkdir(exist_ok=True)
            path.write_text(f"#!/bin/sh\n{_OR_ELSE.format(status=1)}{command}\n")
            path.chmod(0o755)
            yield f"Wrote {path}, which runs `{command}`."
