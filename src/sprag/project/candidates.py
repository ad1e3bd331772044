"""The hooks that might suit a project, and the proof of each in a copy of it.

A hook works if it passes today, fails on a planted fault, and changes none of the project's files either time.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sprag.checks.permits import in_words
from sprag.errors import UsageError
from sprag.project import Options, Project
from sprag.project.loading import sandbox_for
from sprag.project.offline_hooks import matching_files, try_hook
from sprag.project.settings import HookTable
from sprag.util.git import Repository
from sprag.util.paths import BUILD_OUTPUT, CACHES, DEPENDENCIES, child, inside, matcher, read_text
from sprag.util.text import as_text, some, without_colours
from sprag.workspace import Sandbox
from sprag.workspace.boundary import check_workspace
from sprag.workspace.copies import Copy, in_a_copy
from sprag.workspace.dependencies import lend_dependencies

_PYTHON_SYNTAX = """python3 -c '
import ast, sys
sys.tracebacklimit = 0
for name in sys.argv[1:]:
    ast.parse(open(name, "rb").read(), name)
' "$@\""""

_BROKEN = "\n)} not code {(\n"
# Each has something that a tool would mend, so that one which rewrites files gives itself away.
_FAULTS = {
    ".py": "\nimport  os as planted_and_unused\nplanted_fault(\n)\n",
    ".ts": "\nlet  plantedFault: number = 'not a number', spread = [...[1]]\n",
    ".js": "\nlet  plantedFault = [...[undefinedName]]; debugger\n",
}
_SCRIPTS = ["*.tsx", "*.ts", "*.jsx", "*.js", "*.mjs"]
_SOURCES = ["*.py", *_SCRIPTS, "*.rs", "*.go", "*.java", "*.kt", "*.c", "*.cpp", "*.rb", "*.sh"]
_TESTS = ["test_*.py", "*_test.py", "*.test.*", "*.spec.*", "*_test.go", "**/src/test/**/*.*", "test/**/*.js"]
_LOCK_FILES = {"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn", "bun.lock": "bun", "bun.lockb": "bun"}
_LARGEST_COPIED = 50_000_000
_MOST_PLACES = 3


def try_candidates(project: Project, present: Sequence[HookTable]) -> Iterator[tuple[HookTable, str]]:
    """Each hook that the project lacks, with anything that is wrong with it. The first of a name that works wins."""
    taken = {hook.name for hook in present} | {hook.run for hook in present}
    wanted = [hook for hook in _candidates(project) if taken.isdisjoint([hook.name, hook.run])]
    if not wanted:
        return
    with _copy_of(project) as (copy, sandbox, changed):
        for hook in wanted:
            if hook.name not in taken and not (hook.name == "syntax" and {"lint", "types"} & taken):
                problem = _problem(copy, hook, sandbox, changed)
                taken |= set() if problem else {hook.name}
                yield hook, problem


def _problem(copy: Project, hook: HookTable, sandbox: Sandbox, changed: Callable[[], str]) -> str:
    outcome, output = try_hook(copy, hook, sandbox)
    if names := changed():
        return f"it changes {names}."
    if outcome != "passed":
        lines = without_colours(output.text).strip().splitlines()
        said = next((line for line in lines if re.search(r"(?i)\b(error|failed)\b", line)), "".join(lines[-1:]))
        lacked = [f"It was kept from {in_words(output.wanted)}."] if output.wanted else []
        return " ".join(["it fails in the sandbox today.", said.strip()[:200], *output.notes, *lacked])
    for path, fault in _faults_for(copy, hook):
        before = path.read_bytes()
        path.write_bytes(planted := before + fault.encode())
        outcome, _ = try_hook(copy, hook, sandbox, [os.path.relpath(path, copy.hook_folder)])
        is_rewritten = not path.exists() or path.read_bytes() != planted
        path.write_bytes(before)
        if changed() or is_rewritten:
            return "it rewrites the files that it checks."
        if outcome == "failed":
            return ""
    return "it still passes with a fault planted in the code."


def _faults_for(copy: Project, hook: HookTable) -> Iterator[tuple[Path, str]]:
    """A few places to plant a fault, the likeliest first: in the tests, or else in the project's own source."""
    globs = hook.files or _SOURCES
    names = matching_files(copy, _TESTS) if hook.name == "tests" else []
    sources = [name for glob in globs for name in matching_files(copy, [glob]) if not name.endswith(".d.ts")]
    names += sorted(sources, key=lambda name: "src" not in Path(name).parts)
    names = [
        name for name in names if matcher(_SOURCES).match_file(name) and not (copy.hook_folder / name).is_symlink()
    ]
    for name in list(dict.fromkeys(names))[:_MOST_PLACES]:
        subtle = _FAULTS.get(Path(name).suffix.removesuffix("x"))
        if subtle and hook.name in ("lint", "checks", "types", "build"):
            yield copy.hook_folder / name, subtle
        if hook.name != "types" and not (subtle and hook.name == "build" and ".ts" in name):
            yield copy.hook_folder / name, _BROKEN


@contextmanager
def _copy_of(project: Project) -> Iterator[tuple[Project, Sandbox, Callable[[], str]]]:
    """The project as it is on disk, its sandbox, and a function that names and takes back the changes to it."""
    check_workspace(project.workspace)
    root = project.root if inside(project.workspace, [project.root]) else project.workspace
    ignored = {str(root / name) for name in Repository.at(root).ignored()}

    def left_out(folder: str, names: list[str]) -> list[str]:
        def is_wanted(path: Path) -> bool:
            if path.is_symlink():
                return True
            if path.is_dir():
                is_output = path.name in BUILD_OUTPUT and str(path) in ignored
                return not (is_output or path.name in {".git", *CACHES, *DEPENDENCIES})
            is_plain = path.is_file() and path.name != ".git" and os.access(path, os.R_OK)
            return is_plain and path.stat().st_size < _LARGEST_COPIED

        return [name for name in names if not is_wanted(Path(folder, name))]

    with Copy.temporary(root) as files:
        shutil.copytree(root, files.root, symlinks=True, ignore=left_out, dirs_exist_ok=True)
        if not files.share_history(Repository.at(root).resolve("HEAD")):
            files.new_repository()
        sandbox = in_a_copy(sandbox_for(project, Options()), project.root, lend_dependencies(root, files.root))
        files.git.run("add", "--all")

        def changed() -> str:
            names = files.git.ask("diff", "--name-only", "--no-ext-diff").splitlines()
            if names:
                files.git.run("checkout-index", "--all", "--force")
            return some(names)

        copy = Project(root, project.workspace, files.root)
        try:
            yield copy, sandbox, changed
        finally:
            files.remove(copy.moved(project.workspace))


def _candidates(project: Project) -> Iterator[HookTable]:
    """The project's own scripts come first, then the usual commands for its language."""
    folder = project.workspace

    def text_of(name: str) -> str:
        return f"\n{as_text(path.read_bytes())}" if (path := child(folder, name)) and path.is_file() else ""

    def quick(name: str, run: str, *files: str) -> HookTable:
        return HookTable(name=name, on="after_edit", run=run, files=list(files))

    def at_the_stop(run: str, name: str = "tests") -> HookTable:
        return HookTable(name=name, on="before_stop", run=run)

    if scripts := _scripts_in(text_of("package.json")):
        manager = next((program for name, program in _LOCK_FILES.items() if (folder / name).exists()), "npm")
        run = f"{manager} run{'' if manager == 'yarn' else ' --silent'}"
        for name, script in (("lint", "lint"), ("types", "typecheck"), ("types", "type-check"), ("types", "check")):
            if script in scripts:
                yield quick(name, f"{run} {script}", *_SCRIPTS)
        yield from (
            at_the_stop(f"CI=1 {run} {it}", name)
            for name, it in (("tests", "test"), ("build", "build"))
            if it in scripts
        )
    for program, name in (("make", "Makefile"), ("just", "justfile")):
        for hook, target in (("lint", "lint"), ("tests", "test"), ("tests", "check")):
            if f"\n{target}:" in text_of(name):
                yield at_the_stop(f"{program} {target}", "checks" if hook == "lint" else hook)

    if matching_files(project, ["*.py"]):
        tools = next((f"{name}/bin/" for name in (".venv", "venv") if (folder / name / "bin").is_dir()), "")
        if "[tool.ruff" in text_of("pyproject.toml") or text_of("ruff.toml") or text_of(".ruff.toml"):
            yield quick("lint", f'{tools}ruff check --quiet --no-fix --force-exclude "$@"', "*.py")
        yield quick("syntax", _PYTHON_SYNTAX.replace("python3", f"{tools}python3"), "*.py")
        if matching_files(project, ["test_*.py", "*_test.py"]):
            yield at_the_stop(f"{tools}python3 -m pytest -q --tb=short -p no:cacheprovider")
            if any("unittest" in read_text(folder / name) for name in matching_files(project, ["/test_*.py"])):
                yield at_the_stop(f"{tools}python3 -m unittest -q")
    if text_of("tsconfig.json"):
        options = "-b --noEmit" if '"references"' in text_of("tsconfig.json") else "--noEmit"
        yield quick("types", f"node_modules/.bin/tsc {options}", "*.tsx", "*.ts")
    if matching_files(project, ["*.js"]):
        yield quick("syntax", 'for file in "$@"; do node --check "$file" || exit; done', "*.js")
    if text_of("Cargo.toml"):
        yield quick("check", "cargo check --quiet", "*.rs")
        yield at_the_stop("cargo test --quiet")
    if text_of("go.mod"):
        yield quick("vet", "go vet ./...", "*.go")
        yield at_the_stop("go test ./...")
    if text_of("pom.xml"):
        yield from (at_the_stop(f"{mvn} -B -q test") for mvn in ("./mvnw", "mvn") if mvn == "mvn" or text_of("mvnw"))
    if text_of("build.gradle") or text_of("build.gradle.kts"):
        programs = ["./gradlew", "gradle"] if text_of("gradlew") else ["gradle"]
        yield from (at_the_stop(f"{gradle} --no-daemon -q test") for gradle in programs)


def _scripts_in(package: str) -> Collection[str]:
    """The names of the scripts, less those that say that they rewrite files."""
    try:
        scripts = dict(json.loads(package.strip() or "{}").get("scripts") or {})
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"package.json is not valid: {error}") from None
    fixers = {name for name, command in scripts.items() if re.search(r"--(fix|write|apply)(?![\w-])", str(command))}
    return [name for name, command in scripts.items() if fixers.isdisjoint([name, *str(command).split()])]
