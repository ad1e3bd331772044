"""`sprag init`: a short AGENTS.md, and a sprag.toml with the checks that work today."""

import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import tomlkit

from sprag.errors import UsageError
from sprag.project.candidates import try_candidates
from sprag.project.files import Project
from sprag.project.settings import HookTable
from sprag.util.edits import in_style_of, rewrite
from sprag.util.text import counted

_HEADER = """# Sprag's settings for this project. `sprag doctor` checks them.
# model = "anthropic:claude-sonnet-5-6"

[limits]  # for each of your messages
max_steps = 100
# max_cost = 5.0
"""
_AGENTS = """# {name}

- Make the smallest change that does the task, in the style of the code around it.
- {checking}
- Never weaken or delete a test to make it pass.
"""


def initialise(project: Project, agrees: Callable[[str], bool] = lambda question: False) -> Iterator[str]:
    """Write whichever of the two files is missing, and report each thing done or left.

    If there is a sprag.toml, the hooks that it lacks are added only if the user `agrees`.
    """
    hooks, new, existing = list(project.settings.hooks), [], project.file("sprag.toml")
    for hook, problem in try_candidates(project, hooks):
        command = hook.run.splitlines()[0].removesuffix(" -c '")
        if problem:
            yield f"Left out `{command}`: {problem}"
        else:
            new.append(hook)
            verb = "Can add" if existing else "Added"
            yield f'{verb} the hook "{hook.name}" ({hook.on}), `{command}`: it passes now, and caught a planted fault.'
    if existing is None:
        yield _create(project.workspace / "sprag.toml", _HEADER + "".join(map(_as_toml, new)))
    elif new and agrees(f"Add {counted(len(new), 'hook')} to {existing}?"):
        rewrite(existing, partial(_with_hooks, existing, "".join(map(_as_toml, new))))
        yield f"Added {counted(len(new), 'hook')} to {existing}."
    else:
        yield f"Kept {existing}.{' To add those hooks, run: sprag init --yes' if new else ''}"

    if instructions := project.file("AGENTS.md") or project.file("CLAUDE.md") or project.file("GEMINI.md"):
        yield f"Kept {instructions}."
    else:
        tests = [hook.run for hook in (*hooks, *new) if hook.name == "tests"]
        checking = f"Run the tests with `{tests[0]}`." if tests else "Run what you changed before you call it done."
        yield _create(project.workspace / "AGENTS.md", _AGENTS.format(name=project.workspace.name, checking=checking))


def _with_hooks(path: Path, tables: str, before: str) -> str:
    after = before.replace("\r\n", "\n").rstrip("\n") + "\n" + tables
    try:
        tomllib.loads(after.removeprefix("\ufeff"))
    except ValueError:
        raise UsageError(f"{path} lists its hooks inline, so add these by hand:{tables}") from None
    return in_style_of(before, after)


def _create(path: Path, text: str) -> str:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return f"Wrote {path}."


def _as_toml(hook: HookTable) -> str:
    fields = hook.model_dump(exclude_defaults=True)
    if "\n" in hook.run:
        fields["run"] = tomlkit.string(hook.run, literal=True, multiline=True)
    return f"\n[[hooks]]\n{tomlkit.dumps(fields)}"
