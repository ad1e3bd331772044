"""Reading the hooks and permissions of Claude Code's settings, and naming the hooks that Sprag can't run."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import regex
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from sprag.shell.line import parse
from sprag.util.documents import errors_in
from sprag.util.paths import DISK, Disk, child, claude_folder, matcher, read_document
from sprag.util.text import is_secret_variable, mask_lookalikes, passwords_in

EVENTS = "SessionStart UserPromptSubmit PreToolUse PostToolUse PostToolUseFailure Stop SubagentStop PreCompact"
_BY_FOLDED = {event.lower(): event for event in EVENTS.split()}
PROJECT_VARIABLE = re.compile(r"\$\{?CLAUDE_PROJECT_DIR\}?")
_MANAGED = [Path(it, "managed-settings.json") for it in ("/etc/claude-code", "/Library/Application Support/ClaudeCode")]
F = TypeVar("F", bound=BaseModel)
_LIST_OF_NAMES = re.compile(r"[\w\s,|-]*")


def _compiles(pattern: str) -> str:
    try:
        return pattern if pattern == "*" else regex.compile(pattern).pattern
    except regex.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


class _Lenient(BaseModel):
    """A table of Claude Code's settings. Keys that Sprag doesn't use are ignored."""

    model_config = ConfigDict(defer_build=True)


class _Handler(_Lenient):
    type: str = "command"
    command: str = ""
    args: list[str] | None = None
    timeout: float | None = Field(default=None, gt=0)
    condition: str = Field(default="", alias="if")
    background: bool = Field(default=False, alias="async")
    shell: str = "bash"


class _Group(_Lenient):
    matcher: Annotated[str, AfterValidator(_compiles)] | None = None
    hooks: list[_Handler]


class _Permissions(_Lenient):
    deny: list[str] = Field(default=[])
    ask: list[str] = Field(default=[])


class _UsersFile(_Lenient):
    permissions: _Permissions = Field(default_factory=_Permissions)
    env: dict[str, Any] = Field(default={})


class _File(_UsersFile):
    hooks: dict[str, list[_Group]] = Field(default={})
    disabled: bool = Field(default=False, alias="disableAllHooks")


@dataclass(frozen=True)
class Permission:
    """A rule such as `Bash(rm *)` or `Read(./private/**)`. `folder` is its file's, from the project."""

    text: str
    asks: bool
    folder: Path | None = None

    @property
    def tool(self) -> str:
        name = self.text.partition("(")[0].strip()
        return name.capitalize() if name.lower() in ("bash", "read", "edit", "write") else name

    @property
    def pattern(self) -> str:
        pattern = self.text.strip().removesuffix(")").partition("(")[2].strip()
        return "" if pattern == "*" and self.tool == "Bash" else pattern


def matches_command(pattern: str, line: str) -> bool:
    """Whether any command of a line fits the pattern of a `Bash(...)` rule, in which only `*` is special."""
    glob = re.sub(r":\*$", "[ :]*", " ".join(pattern.replace("[", "[[]").replace("?", "[?]").split()))
    texts = [text for command in parse(line).commands for text in (*command.readings, " ".join(command.words))]
    return any(fnmatchcase(text, glob) or fnmatchcase(f"{text} ", glob) for text in (*texts, line.strip()))


@dataclass(frozen=True)
class ClaudeHook:
    event: str
    command: str
    matcher: str = ""
    condition: str = ""
    timeout: float = 600
    background: bool = False

    @property
    def name(self) -> str:
        return f"claude:{self.event}"

    def matches(self, subject: str | None, input: dict[str, Any], folder: Path) -> bool:
        if subject is None:
            return True
        subjects = [subject, "Task"] if subject == "Agent" else [subject]
        if self.matcher.strip() in ("", "*"):
            named = True
        elif _LIST_OF_NAMES.fullmatch(self.matcher):
            named = any(name.strip() in subjects for name in re.split("[,|]", self.matcher))
        else:
            named = any(regex.search(self.matcher, name) for name in subjects)
        return named and (not self.condition or self._holds(subjects, input, folder))

    def _holds(self, subjects: Sequence[str], input: dict[str, Any], folder: Path) -> bool:
        """Whether the hook's `if` matches. It is one permission rule, such as `Bash(git *)` or `Edit(*.ts)`."""
        tool, _, pattern = self.condition.removesuffix(")").partition("(")
        if tool not in subjects and (tool, subjects[0]) != ("Edit", "Write"):
            return False
        if pattern and tool == "Bash":
            return matches_command(pattern, input["command"])
        if pattern and "file_path" in input:
            return matcher(pattern.removeprefix("./")).match_file(input["file_path"].removeprefix(f"{folder}/"))
        return True


@dataclass(frozen=True)
class ClaudeSettings:
    """`env` is set for commands and hooks. The variables in `withheld` are not, since they hold secrets."""

    hooks: tuple[ClaudeHook, ...] = ()
    unsupported: tuple[str, ...] = ()
    permissions: tuple[Permission, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    withheld: tuple[str, ...] = ()

    @classmethod
    def load(cls, project: Path, folders: Sequence[Path] = (), disk: Disk = DISK) -> Self:
        """Permissions come from `folders`, if given: the real project's root, and those down to the workspace."""
        layered = _all_files(folders or [project], disk)
        permissions = tuple(dict.fromkeys(_permissions(layered)))
        given = {name: _as_variable(value) for file, _ in layered for name, value in file.env.items()}
        env = {name: value for name, value in given.items() if _is_for_commands(name, value)}
        withheld = tuple(name for name in given if name not in env)
        files = list(_files(project, disk))
        hooks, unsupported = [], []
        for name, groups in (item for file in files for item in file.hooks.items()):
            for group, handler in [(each, handler) for each in groups for handler in each.hooks]:
                if problem := _problem(name, handler):
                    unsupported.append(problem)
                elif not re.search(r"\bsprag hook\b", handler.command):
                    hooks.append(_hook(_BY_FOLDED[name.lower()], group, handler, project))
                    if handler.background:
                        unsupported.append(f"{name}: an `async` hook is waited for, and can't block")
        if any(file.disabled for file in files):
            return cls((), (), permissions, env, withheld)
        return cls(tuple(dict.fromkeys(hooks)), tuple(dict.fromkeys(unsupported)), permissions, env, withheld)


def _files(project: Path, disk: Disk) -> Iterator[_File]:
    if folder := child(project, ".claude", disk):
        for name in ("settings.json", "settings.local.json"):
            if path := child(folder, name, disk):
                yield _read(disk.to_read(path), _File)


def _read(path: Path, shape: type[F]) -> F:
    with errors_in(path):
        return shape.model_validate(read_document(path))


def _all_files(folders: Sequence[Path], disk: Disk) -> list[tuple[_UsersFile, Path]]:
    """Each settings file with its folder, the one that wins last."""

    def users(*paths: Path) -> list[tuple[_UsersFile, Path]]:
        return [(_read(path, _UsersFile), path.parent) for path in paths if os.path.isfile(path)]

    below = [folder for folder in folders if folder.is_relative_to(folders[0])]
    own = [(file, folder.relative_to(folders[0])) for folder in below for file in _files(folder, disk)]
    return [*users(claude_folder() / "settings.json"), *own, *users(*_MANAGED)]


def _permissions(files: Sequence[tuple[_UsersFile, Path]]) -> Iterator[Permission]:
    for file, folder in files:
        yield from (Permission(text, False, folder) for text in file.permissions.deny)
        yield from (Permission(text, True, folder) for text in file.permissions.ask)


def _as_variable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _is_for_commands(name: str, value: str) -> bool:
    is_secret = is_secret_variable(name, value) or passwords_in(value) or mask_lookalikes(value) != value
    is_the_sandboxes = name.upper() in ("HOME", "TMPDIR") or name.upper().endswith("_PROXY")
    return name.isidentifier() and name.isascii() and "\0" not in value and not (is_secret or is_the_sandboxes)


def _problem(event: str, handler: _Handler) -> str | None:
    if event.lower() not in _BY_FOLDED:
        return f"{event}: this event is not supported"
    if handler.type.lower() != "command" or handler.shell != "bash":
        return f"{event}: only bash command hooks are supported, not `{handler.type}` ({handler.shell})"
    return None if handler.command.strip() else f"{event}: a hook has no command"


def _hook(event: str, group: _Group, handler: _Handler, project: Path) -> ClaudeHook:
    command = handler.command
    if handler.args is not None:
        words = [PROJECT_VARIABLE.sub(lambda _: str(project), word) for word in (command, *handler.args)]
        command = shlex.join(words)
    timeout = handler.timeout or (30 if event == "UserPromptSubmit" else 600)
    return ClaudeHook(event, command, group.matcher or "", handler.condition, timeout, handler.background)
