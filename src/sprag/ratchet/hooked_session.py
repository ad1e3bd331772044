"""What `sprag hook` remembers of another agent's session, and how it finds what a call did."""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from sprag.checks.trail import Trail
from sprag.core.effects import Effect
from sprag.ratchet.shortcut import stamp
from sprag.ratchet.working_tree import STATUS, Copies, WorkingTree, texts_in
from sprag.shell.line import parse
from sprag.util.paths import locked, private_folder, remove_folder, replace_file

_KEPT_SECONDS = 7 * 24 * 3600


@dataclass
class Memory:
    """`unmended` holds, for each rule, the offending files as they were before. `commits` have wrong messages."""

    trail: Trail = field(default_factory=Trail)
    unmended: dict[str, Copies] = field(default_factory=dict)
    commits: dict[str, list[str]] = field(default_factory=dict)
    refusals: int = 0


@dataclass(frozen=True)
class Done:
    """What a call turned out to do. `asked` are the rules that the user was asked about before it."""

    effect: Effect
    commits: Sequence[str] = ()
    asked: Sequence[str] = ()


@dataclass(frozen=True)
class HookedSession:
    folder: Path
    tree: WorkingTree

    @property
    def copies(self) -> Path:
        return self.folder / "copies"

    def _load(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):
            return dict(json.loads((self.folder / name).read_bytes()))
        return {}

    def recalled(self) -> Memory:
        stored = self._load("memory")
        return Memory(Trail(**stored.pop("trail", {})), **stored)

    @contextmanager
    def remembering(self) -> Iterator[Memory]:
        """Calls can run at the same time, so their hooks take turns here."""
        with locked(self._made() / "lock", wait=True):
            yield (memory := self.recalled())
            replace_file(self.folder / "memory", json.dumps(asdict(memory)).encode())

    def _made(self) -> Path:
        if not self.folder.is_dir():
            for old in self.folder.parent.glob("*"):
                with suppress(OSError):
                    if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
                        remove_folder(old)
        return private_folder(self.folder)

    def begin(self, call: str, effect: Effect, asked: Sequence[str]) -> None:
        """Note how the files are now, so that what the user has changed so far is never laid to the call."""
        covered = [path for path in effect.paths if any(guard.covers(path) for guard in self.tree.guards)]
        start = (
            self._start(*self.tree.status()) if effect.command else self._start("", covered) | {"is_a_command": False}
        )
        (self._made() / call).write_text(json.dumps(start | {"asked": asked}))

    def _start(self, head: str, paths: Sequence[str]) -> dict[str, Any]:
        files = self.tree.copy(paths, self._made() / "copies")
        return {"head": head, "time": int(time.time()), "files": files, "asked": [], "is_a_command": True}

    def for_a_pass(self) -> dict[str, Any] | None:
        """What `begin` would note for a command, and how to tell that it still would. That takes git."""
        git = self.tree.repository
        if not (git.folders and git.program):
            return None
        head, paths = self.tree.status(listing := git.run(*STATUS))
        if not all(os.fsencode(path) in listing for path in paths):
            return None
        return {
            "stamps": {path: stamp(path) for path in (str(self.tree.base / it) for it in paths)},
            "git": [git.program, "-C", str(git.root), *git.options, *STATUS],
            "listing": os.fsdecode(listing),
            "folder": str(self.folder),
            "start": self._start(head, paths),
        }

    def end(self, call: str, effect: Effect) -> Done | None:
        """The call with the files that changed while it ran, less what git brought."""
        if not (start := self._load(call)):
            return None
        (self.folder / call).unlink(missing_ok=True)
        earlier, commits = start["files"], list[str]()
        if effect.command:
            head, paths = self.tree.status()
            commits = self._commits_since(start) if head != start["head"] else []
            committed = [path for commit in commits for path in self._changed_by(commit)]
            now = self.tree.copy([*paths, *committed], self.copies)
            earlier = {path: name for path, name in earlier.items() if now.get(path, "") != name}
            origin = self._origin(commits[0], start["head"]) if commits else head or "HEAD"
            others = [path for path in now if path not in start["files"]]
            before = self.tree.in_commit(origin, others) if self.tree.repository.folders else dict.fromkeys(others)
            before = self._less_the_brought(before | texts_in(earlier, self.copies), now, effect.command)
        else:
            before = texts_in(earlier, self.copies)
        files = self.tree.changed(before)
        messages = [self.tree.repository.message_of(commit) for commit in commits]
        effect = replace(effect, messages=messages).with_files(files)
        return Done(effect, commits, start["asked"])

    def _origin(self, first: str, head: str) -> str:
        """What the call's first commit began from: its parent, or the commit that it amended."""
        git = self.tree.repository
        return head if head and git.resolve(f"{first}^") == git.resolve(f"{head}^") else f"{first}^"

    def clear_others_of(self, paths: Sequence[str]) -> None:
        """These changes have been judged, so they aren't laid to a call that is running at the same time."""
        for other in self.folder.glob("call-*"):
            if paths and (start := self._load(other.name)):
                own = [path for path in paths if start["is_a_command"] or path in start["files"]]
                other.write_text(json.dumps(start | {"files": start["files"] | self.tree.copy(own, self.copies)}))

    def _commits_since(self, start: dict[str, Any]) -> list[str]:
        """Those that `git commit` has made, oldest first."""
        log = self.tree.repository.ask("log", "-g", "-200", "--no-show-signature", "--date=unix", "--format=%H %gd %gs")
        made = []
        for commit, entry, action in (line.split(" ", 2) for line in log.splitlines()):
            if commit == start["head"] or int(entry.partition("{")[2].rstrip("}")) < start["time"]:
                break
            made += [commit] if action.startswith(("commit:", "commit (amend)", "commit (initial)")) else []
        return made[::-1]

    def _changed_by(self, commit: str) -> list[str]:
        return self.tree.names_in("diff-tree", "-r", "-z", "--root", "--name-only", "--no-commit-id", commit)

    def _less_the_brought(self, before: dict[str, str | None], dirty: Copies, line: str) -> dict[str, str | None]:
        commands = [command for command in parse(line).commands if command.program != "cd"]
        if not (before and any(command.brings_files for command in commands)):
            return before
        if all(
            command.brings_files or command.plain.startswith(("git status", "git log", "git fetch"))
            for command in commands
        ):
            return {}
        git, present = self.tree.repository, [path for path in before if (self.tree.base / path).is_file()]
        blobs = git.ask("hash-object", "--stdin-paths", stdin="".join(f"{self.tree.base / it}\n" for it in present))
        kinds = git.ask("cat-file", "--batch-check=%(objecttype)", stdin=f"{blobs}\n").split("\n")
        is_staging = any(re.match(r"git (add|commit|stash(?! (pop|apply)))", it.plain) for it in commands)
        known = {path for path, kind in zip(present, kinds, strict=False) if kind == "blob" and not is_staging}
        # A file that is now as HEAD has it was restored.
        return {path: text for path, text in before.items() if path in dirty and path not in known}
