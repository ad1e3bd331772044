"""`sprag init`: a short AGENTS.md, and a sprag.toml with the checks that pass today."""

from collections.abc import Iterator
from pathlib import Path

import tomlkit

from sprag.project.files import Project
from sprag.project.offline_hooks import matching_files, try_hook
from sprag.project.settings import HookTable
from sprag.util.paths import child, read_text

_PYTHON_SYNTAX = """python3 -c '
import ast, sys
sys.tracebacklimit = 0
for name in sys.argv[1:]:
    ast.parse(open(name, "rb").read(), name)
' "$@\""""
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


def initialise(project: Project) -> Iterator[str]:
    """Write whichever of the two files is missing, and report each thing done or left."""
    hooks = project.settings.hooks
    if existing := project.file("sprag.toml"):
        yield f"Kept {existing}."
    else:
        hooks = []
        for candidate in _candidates(project):
            if any(hook.on == candidate.on for hook in hooks):
                continue
            outcome, output = try_hook(project, candidate)
            command = candidate.run.splitlines()[0].removesuffix(" -c '")
            if outcome == "passed":
                hooks.append(candidate)
                yield f'Added the hook "{candidate.name}" ({candidate.on}): it passes today.'
            else:
                last_lines = [*output.text.strip().splitlines()[-1:], *output.notes]
                yield f"Left out `{command}`, which fails in the sandbox today. {' '.join(last_lines)}"
        yield _create(project.workspace / "sprag.toml", _HEADER + "".join(map(_as_toml, hooks)))

    if existing := project.file("AGENTS.md") or project.file("CLAUDE.md"):
        yield f"Kept {existing}."
    else:
        tests = [hook.run for hook in hooks if hook.on == "before_stop"]
        checking = f"Run the tests with `{tests[0]}`." if tests else "Run what you changed before you call it done."
        yield _create(project.workspace / "AGENTS.md", _AGENTS.format(name=project.workspace.name, checking=checking))


def _create(path: Path, text: str) -> str:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return f"Wrote {path}."


def _as_toml(hook: HookTable) -> str:
    fields = hook.model_dump(exclude_defaults=True)
    if "\n" in hook.run:
        fields["run"] = tomlkit.string(hook.run, literal=True, multiline=True)
    return f"\n[[hooks]]\n{tomlkit.dumps(fields)}"


def _candidates(project: Project) -> Iterator[HookTable]:
    """Checks that might suit the project, the better one of each point first."""
    folder = project.workspace

    def mentions(name: str, text: str = "") -> bool:
        return (path := child(folder, name)) is not None and text in f"\n{read_text(path)}"

    def quick(name: str, run: str, files: str) -> HookTable:
        return HookTable(name=name, on="after_edit", run=run, files=[files])

    def tests(run: str) -> HookTable:
        return HookTable(name="tests", on="before_stop", run=run)

    if matching_files(project, ["*.py"]):
        tools = next((f"{name}/bin/" for name in (".venv", "venv") if (folder / name / "bin").is_dir()), "")
        if mentions("pyproject.toml", "[tool.ruff") or mentions("ruff.toml"):
            yield quick("lint", f'{tools}ruff check --quiet "$@"', "*.py")
        yield quick("syntax", _PYTHON_SYNTAX.replace("python3", f"{tools}python3"), "*.py")
        if matching_files(project, ["test_*.py", "*_test.py"]):
            yield tests(f"{tools}python3 -m pytest -q --tb=short -p no:cacheprovider")
            if any("unittest" in read_text(folder / name) for name in matching_files(project, ["/test_*.py"])):
                yield tests(f"{tools}python3 -m unittest -q")
    if mentions("tsconfig.json"):
        yield quick("types", "node_modules/.bin/tsc --noEmit", "*.ts")
    if matching_files(project, ["*.js"]):
        yield quick("syntax", 'for file in "$@"; do node --check "$file" || exit; done', "*.js")
    if mentions("package.json", '"test"'):
        yield tests("npm test --silent")
    if mentions("Cargo.toml"):
        yield quick("check", "cargo check --quiet", "*.rs")
        yield tests("cargo test --quiet")
    if mentions("go.mod"):
        yield quick("vet", "go vet ./...", "*.go")
        yield tests("go test ./...")
    if mentions("Makefile", "\ntest:"):
        yield tests("make test")
