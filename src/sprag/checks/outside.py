"""Running a command outside the sandbox: what the user is told first, and whether their yes can be remembered."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from sprag.shell.files import scripts
from sprag.shell.line import Command, parse, walk
from sprag.util.git import Git
from sprag.util.paths import inside
from sprag.util.programs import trusted_program

RUNS_OUTSIDE = "it runs outside the sandbox, with your rights and credentials"
_HOOKS = {
    "push": "pre-push",
    "commit": "pre-commit prepare-commit-msg commit-msg post-commit",
    "checkout": "post-checkout",
    "switch": "post-checkout",
    "fetch": "",
    "ls-remote": "",
}
_SCRIPTS_OF = {
    "npm pnpm yarn bun npx": "the scripts of package.json and its dependencies",
    "cargo go mvn gradle pip uv poetry tox nox pytest pre-commit mise task rake bundle terraform": "the project's code",
}
# What git, gh and docker start in turn.
_HELPERS = ("git", "ssh", "sh", "bash", "gpg", "git-lfs", "git-credential-manager", "docker-credential-desktop")
_ONLY_WORDS = {
    "program",
    "command",
    "command_name",
    "word",
    "number",
    "string",
    "string_content",
    "raw_string",
    "concatenation",
}
_ONLY_FOLLOWS = {"git", "cd", "echo", "head", "tail"}


def may_start(line: str, root: Path) -> list[str]:
    """What else of the project's a line may run. The agent can have changed any of it."""
    found = [
        name for name in scripts(line) if inside(Path(os.path.realpath(root / name)), [root]) and (root / name).exists()
    ]
    for command in parse(line).commands:
        found += [what for programs, what in _SCRIPTS_OF.items() if command.program in programs.split()]
        found += [f"the workspace's own {name}" for name in _planted([command.words[0], *_HELPERS], root)]
        if command.program == "docker" and {"build", "compose", "buildx"} & set(command.words):
            found.append("the project's Docker files")
        if command.program in ("git", "gh"):
            found += _started_by_git(command, root)
    return list(dict.fromkeys(found))


def _planted(names: Sequence[str], root: Path) -> list[str]:
    """Those of the programs that the user's PATH finds in the workspace."""
    search = os.pathsep.join(str(root / folder) for folder in os.get_exec_path())
    found = {name: Path(path) for name in names if "/" not in name and (path := shutil.which(name, path=search))}
    return [
        name for name, path in found.items() if inside(path.parent.resolve(), [root]) or inside(path.resolve(), [root])
    ]


def _started_by_git(command: Command, root: Path) -> Iterator[str]:
    verb = "".join(command.plain.split()[1:2])
    if command.program == "gh":
        verb = "checkout" if "checkout" in command.words else "push" if "create" in command.words else "fetch"
    elsewhere = [value for option, value in pairwise(command.words) if option == "-C"]
    for folder in {root.joinpath(start, *elsewhere) for start in command.folders}:
        git = Git(folder, trusted_program("git", root))
        if not (os.path.isdir(folder) and (hooks := git.ask("rev-parse", "--git-path", "hooks"))):
            continue
        wanted = [*_HOOKS[verb].split(), "reference-transaction"] if verb in _HOOKS else None
        for path in sorted((folder / hooks).glob("*")):
            if os.access(path, os.X_OK) and path.suffix != ".sample" and (wanted is None or path.name in wanted):
                yield f"the git hook {path.name}"
        if git.ask("rev-parse", "--show-toplevel") != Git(root, git.program).ask("rev-parse", "--show-toplevel"):
            yield f"whatever the git settings in {os.path.relpath(folder, root)} name"
        urls = [url.removeprefix("file://") for url in (*command.operands[1:2], *git.ask("remote", "-v").split())]
        if any(
            inside((it := (folder / url).resolve()), [root]) and _is_a_repository(it) for url in urls if "\0" not in url
        ):
            yield "the hooks of a remote that is inside the workspace"


def _is_a_repository(folder: Path) -> bool:
    return os.path.exists(folder / "HEAD") or os.path.exists(folder / ".git")


def plain_command(line: str) -> Command | None:
    """The line's one command, if it is only words: no pipe, list, redirection, variable, glob or wrapper."""
    parsed = parse(line)
    if len(parsed.commands) != 1 or parsed.syntax.has_error:
        return None
    for node in walk(parsed.syntax):
        is_a_glob = node.type == "word" and re.search(rb"[*?\[{]", node.text or b"")
        if is_a_glob or node.type == "&" or (node.is_named and node.type not in _ONLY_WORDS):
            return None
    return parsed.commands[0]


def is_a_push(line: str) -> bool:
    """Whether a line does little but push, which never works without the user's credentials."""
    commands = parse(line).commands
    pushes = any(command.plain.split()[:2] == ["git", "push"] for command in commands)
    return pushes and all(command.words[0] in _ONLY_FOLLOWS for command in commands)
