"""Finding what the user has written for their agents: instruction files, rules, skills and subagents."""

import asyncio
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from sprag.core.protocols import Workspace
from sprag.core.run import Run
from sprag.errors import ToolError, UsageError
from sprag.util.front_matter import Document
from sprag.util.paths import (
    child,
    claude_folder,
    codex_folder,
    from_root,
    inside,
    place_for,
    read_document,
    with_each_choice,
)
from sprag.workspace.boundary import holds_secrets

T = TypeVar("T")
Skipped = Callable[[str], None]
_IN_A_FOLDER = ("agents.md", "agents.override.md", "claude.md", ".claude", "claude.local.md")
_CODE = re.compile(r"^ *(```|~~~).*?^ *\1|`[^`\n]*`", re.DOTALL | re.MULTILINE)
_MENTION = re.compile(r"""(?<![^\s(\[*_"'])@((?:\\ |[^\s\0]){1,500})""")
_MOST_HOPS = 4


@dataclass(frozen=True)
class Definition:
    """A skill or a subagent."""

    name: str
    path: Path
    document: Document

    @property
    def description(self) -> str:
        first = self.document.body.partition("\n\n")[0].lstrip("# ")
        given = f"{self.document.text('description') or first} {self.document.text('when_to_use')}"
        return " ".join(given.split())[:1024]


@dataclass(frozen=True)
class SetupFiles:
    """`skipped` is told of each file that is left out, and why."""

    workspace: Workspace
    skipped: Skipped

    def personal(self) -> list[Path]:
        """The user's own instruction files, for every project."""
        codex = codex_folder()
        found = [child(claude_folder(), "CLAUDE.md"), child(codex, "AGENTS.override.md") or child(codex, "AGENTS.md")]
        return [path for path in found if path and os.path.isfile(path)]

    def down_to_the_workspace(self) -> list[Path]:
        """The instruction files of each folder from the project's root."""
        return [path for it in from_root(self.workspace.project, self.workspace.root) for path in self.in_folder(it)]

    def in_folder(self, folder: Path) -> list[Path]:
        """A folder's instruction files."""
        with suppress(OSError):
            names = {name.lower(): folder / name for name in sorted(os.listdir(folder), reverse=True)}
            paths = (names[name] for name in _IN_A_FOLDER if name in names)
            files = [child(path, "CLAUDE.md") if path.name.lower() == ".claude" else path for path in paths]
            return [path for path in files if path and os.path.isfile(path) and self._may_read(path)]
        return []

    def rules(self) -> dict[Path, list[str]]:
        """The files of `.claude/rules`, each with the globs of the paths that it is for, if it names any."""
        found = {}
        for path in (path for folder in self._claude_folders(nested=False) for path in _markdown_in(folder, "rules")):
            if document := self._read(path):
                found[path] = [
                    it for glob in document.items("paths") for it in with_each_choice(glob.removeprefix("./"))
                ]
        return found

    def imports(self, path: Path, text: str, hops: int = _MOST_HOPS) -> Iterator[Path]:
        """The files that a text names with @, and those that they name."""
        for name, target in imported_by(path, text).items():
            if target is None:
                if name.lower().endswith(".md"):
                    self.skipped(f"{path} imports {name}, which doesn't exist.")
            elif hops == 0:
                self.skipped(f"{path} imports {name}, which is more than {_MOST_HOPS} imports deep.")
            elif self._may_read(target, named_by=path) and (document := self._read(target, named_by=path)):
                yield target
                yield from (it for it in self.imports(target, document.body, hops - 1) if it != path)

    def skills(self) -> dict[str, Definition]:
        """A project's skill wins over one of the same name in the home folder. A custom command is a skill too."""
        tops = [Path.home(), *from_root(self.workspace.project, self.workspace.root)]
        folders = [("", top / ".agents") for top in tops[:1]] + [*plugins(self.workspace.project)]
        folders += [
            ("", folder) for folder in (*self._claude_folders(nested=True), *(top / ".agents" for top in tops[1:]))
        ]
        found = {}
        for prefix, folder in folders:
            paths = [(path.stem, path) for path in _markdown_in(folder, "commands")]
            paths += [
                (it.name, path)
                for it in sorted(place_for(folder, "skills").glob("*/"))
                if (path := child(it, "SKILL.md"))
            ]
            for name, path in paths:
                if path.name.lower() == "skill.md" and not self._is_the_projects(path):
                    self.workspace.allow_reading(path.parent.resolve())
                if skill := self._define(prefix, name, path):
                    found[skill.name] = skill
        return dict(sorted(found.items()))

    def agents(self) -> dict[str, Definition]:
        folders = [*plugins(self.workspace.project), *(("", it) for it in self._claude_folders(nested=False))]
        found = [
            self._define(prefix, it.stem, it) for prefix, folder in folders for it in _markdown_in(folder, "agents")
        ]
        return {agent.name: agent for agent in sorted(filter(None, found), key=lambda agent: agent.name)}

    def _define(self, prefix: str, name: str, path: Path) -> Definition | None:
        if (document := self._read(path)) is None:
            return None
        given = document.text("name")
        definition = Definition(prefix + (given if re.fullmatch(r"[\w:-]+", given) else name), path, document)
        if not definition.description:
            self.skipped(f"{path} is left out, because it is empty.")
        return definition if definition.description else None

    def _claude_folders(self, *, nested: bool) -> list[Path]:
        """The user's own, then the project's, the nearest last."""
        above = [child(top, ".claude") for top in from_root(self.workspace.project, self.workspace.root)]
        below = self.workspace.checkpoints.boundary.named(".claude") if nested else []
        return list(dict.fromkeys([claude_folder(), *(it for it in below if it not in above), *filter(None, above)]))

    def _read(self, path: Path, named_by: Path | None = None) -> Document | None:
        try:
            return Document.read(path) if self._may_read(path, named_by) else None
        except UsageError as error:
            self.skipped(f"{error} It is left out.")
            return None

    def _is_the_projects(self, path: Path) -> bool:
        return inside(path, [self.workspace.project, self.workspace.root])

    def _may_read(self, path: Path, named_by: Path | None = None) -> bool:
        """A cloned project could name or link to a file of credentials, so it gets only what the agent could read."""
        real = path.resolve()
        is_a_personal_note = path.suffix == ".md" and path.parent == claude_folder()
        try:
            if holds_secrets(real):
                raise ToolError
            if self._is_the_projects(named_by or path) and not is_a_personal_note and (named_by or real != path):
                self.workspace.locate(str(path))
        except ToolError:
            what = f"{named_by} imports {path}, which" if named_by else f"{path} links to a file that"
            self.skipped(f"{what} the sandbox hides, so it was not read. `read` under [sandbox] can allow its folder.")
            return False
        return True


async def look_up(run: Run, look: Callable[[SetupFiles], T]) -> T:
    """Look through a run's set-up files in a thread, and tell the user of those that were left out."""
    skipped: list[str] = []
    try:
        return await asyncio.to_thread(look, SetupFiles(run.files, skipped.append))
    finally:
        for text in skipped:
            run.top.notify(text)


def imported_by(path: Path, text: str) -> dict[str, Path | None]:
    return mentions(_CODE.sub("", text), path.parent, path.resolve().parent)


def mentions(text: str, *folders: Path) -> dict[str, Path | None]:
    """The names after an @, each with its path from the first folder that has it, or None.

    Names may hold brackets, so the punctuation or line number that follows one is dropped only until a file is found.
    """
    found: dict[str, Path | None] = {}
    for word in (word.replace("\\ ", " ") for word in _MENTION.findall(text)):
        ends = [len(word), *(mark.start() for mark in reversed(list(re.finditer(r"""[.,;:!?'"#)\]*>]""", word))))]
        paths = (
            (word[:end], Path(os.path.normpath(it / os.path.expanduser(word[:end]))))
            for end in ends
            if end
            for it in folders
        )
        name, path = next((it for it in paths if os.path.isfile(it[1])), (word.rstrip(".,;:!?'\")]*"), None))
        found[name] = path
    return found


def plugins(project: Path) -> Iterator[tuple[str, Path]]:
    """The folder of each plugin that is switched on in Claude Code, with the prefix of its names."""
    listing, enabled = claude_folder() / "plugins/installed_plugins.json", {}
    files = [
        claude_folder() / "settings.json",
        *(project / ".claude" / it for it in ("settings.json", "settings.local.json")),
    ]
    if not listing.is_file():
        return
    with suppress(UsageError, AttributeError, KeyError, TypeError, ValueError):
        for path in filter(Path.is_file, files):
            enabled.update(read_document(path).get("enabledPlugins", {}))
        for name, installs in read_document(listing)["plugins"].items():
            if enabled.get(name):
                install = installs[-1] if isinstance(installs, list) else installs
                yield f"{name.partition('@')[0]}:", Path(install["installPath"])


def _markdown_in(top: Path, name: str) -> list[Path]:
    """Shared rules are often a link to a folder."""
    walked = islice(os.walk(place_for(top, name), followlinks=True), 200)
    return sorted(Path(above, name) for above, _, names in walked for name in names if name.lower().endswith(".md"))
