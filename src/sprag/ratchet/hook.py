"""`sprag hook`: the project's guards, as a hook of another agent's. It runs before every call, so it imports little.

Nothing is put back here, since the user may have written it. The agent is told, and can't stop until it is mended.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sprag.checks.guard import STOP, Guard, Hit, guard_in, lines_for, rule_files
from sprag.checks.trail import Trail, passed_in, state_of
from sprag.core.effects import Effect
from sprag.errors import UsageError
from sprag.ratchet.hook_event import AgentEvent
from sprag.ratchet.records import ratchet_folder, remember
from sprag.ratchet.shortcut import call_name, leave_pass, stamp
from sprag.shell.files import MAY_WRITE
from sprag.shell.line import parse
from sprag.util.paths import from_root, project_root
from sprag.util.text import short_hash

if TYPE_CHECKING:
    from sprag.ratchet.hooked_session import Done, HookedSession, Memory

MOST_REFUSALS = 5
_MEND = "The change is still there. Mend it now: you can't stop until you have."
_AMEND = "The commit is still there. Amend its message now."
_NOT_FINISHED = "You have not finished. Mend this first; if it was the user's own change, leave it and say so."
_CANT_ASK = "This needs the user's decision, and they can't be asked from here. Tell them, so that they can do it."
_TO_ASK = "This has happened without the user's decision. Tell them, and ask whether it may stay."
_BROKEN = "Until it is mended, only changes to that file can go ahead. Tell the user."
_OWN_RULES = {"protects": "/.sprag/rules/", "action": "ask", "message": "The rules are the user's to change."}


@dataclass
class Answer:
    """`refusals` go to the model. `questions` and `notices` go to the user."""

    refusals: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def reply_to(payload: bytes) -> None:
    try:
        event = json.loads(payload)
        hook = AgentHook(dict(event))
    except (ValueError, TypeError) as error:
        answer = Answer([f"sprag: The input is not a hook event, so the call is blocked: {error}"])
        moment = None
    else:
        answer, moment = hook.answer(), hook.event.moment
    if answer.refusals:
        reason = "\n".join(answer.refusals).encode(errors="replace")
        # The status and stderr block in every agent. With only those, Claude Code quotes the hook's whole command.
        if moment == "before":
            print(json.dumps({"decision": "block", "reason": reason.decode()}))
        sys.stderr.buffer.write(reason + b"\n")
        sys.exit(2)
    said: dict[str, Any] = {"systemMessage": "\n".join(answer.notices)} if answer.notices else {}
    if answer.questions:
        decision = {"permissionDecision": "ask", "permissionDecisionReason": "\n".join(answer.questions)}
        said["hookSpecificOutput"] = {"hookEventName": "PreToolUse", **decision}
    if said:
        print(json.dumps(said))


class AgentHook:
    def __init__(self, event: dict[str, Any]) -> None:
        self.event = AgentEvent(event)
        self.guards: list[Guard] = []
        self.said = Answer()
        self.is_mending = self.is_judged = False

    def answer(self) -> Answer:
        """Trouble of Sprag's own blocks a call that it couldn't judge. Any other trouble only goes to the user."""
        try:
            if self.event.moment and (base := self.event.base):
                self.base = base
                self._load(base)
                {"before": self._before, "after": self._after, "stop": self._stop}[self.event.moment]()
                self._leave_pass()
        except Exception as error:
            told = self.said.refusals if self.event.moment == "before" and not self.is_judged else self.said.notices
            told.append(f"sprag: The guards couldn't be applied. {error}")
        return self.said

    def _leave_pass(self) -> None:
        """Let the next shell call take the short way. An older pass goes stale by itself."""
        words = [guard.words for guard in self.guards]
        if None in words or self.is_mending or self.event.is_before_an_edit or not self.event.is_at_home:
            return
        if files := self.session.for_a_pass() if self._follows_calls else {"stamps": {}}:
            signs = [MAY_WRITE, r"\bcd\b", *sorted({word for each in words for word in each or ()})]
            leave_pass(self.event.fields, files | {"words": "|".join(signs), "stamps": files["stamps"] | self._stamps})

    def _load(self, base: Path) -> None:
        folders = [
            folder / name for folder in from_root(base, self.event.folder) for name in (".sprag", ".sprag/rules")
        ]
        sources = [Path(__file__), *folders, *rule_files(base), *(path.parent for path in rule_files(base))]
        self._stamps = {str(path): stamp(str(path)) for path in sources}
        for path in rule_files(base):
            try:
                self.guards += filter(None, [guard_in(path)])
            except UsageError as error:
                if self.event.moment == "before" and not self.event.names(path.name):
                    self.said.refusals.append(f"sprag: A rule is broken. {error}\n{_BROKEN}")
                elif self.event.moment == "stop":
                    self.said.notices.append(f"Sprag: a rule is broken. {error}")
                self.is_mending = True

    @cached_property
    def session(self) -> "HookedSession":
        from sprag.ratchet.hooked_session import HookedSession
        from sprag.ratchet.working_tree import WorkingTree

        name = short_hash(str(self.event.fields.get("session_id")))
        return HookedSession(ratchet_folder(self.base) / "sessions" / name, WorkingTree(self.base, self.guards))

    @property
    def _follows_calls(self) -> bool:
        return any(guard.looks_at != "command" for guard in self.guards)

    def _hits(self, guard: Guard, effect: Effect, memory: "Memory | None") -> list[Hit]:
        if not guard.run:
            return guard.hits(effect, memory.trail if memory else None)
        from sprag.project import Project
        from sprag.project.offline_hooks import run_guard

        is_exempt = guard.without_the_exempt(effect) is not effect
        return [] if is_exempt else run_guard(Project(project_root(self.base), self.base), guard, effect, self.base)

    def _fired(self, guard: Guard, hits: Sequence[Hit], then: str = "") -> str:
        remember(project_root(self.base), "firings", {"rule": guard.id, "agent": self.event.agent.name})
        return "\n".join(filter(None, [guard.explain(hits), then]))

    def _before(self) -> None:
        effect, asked = self.event.foreseen_effect(), []
        memory = self.session.recalled() if self._follows_calls else None
        touches_rules = not self.is_mending and any(path.lower().startswith(".sprag/") for path in effect.paths)
        own = [Guard.from_table("rules", _OWN_RULES)] if touches_rules else []
        for guard in (it for it in (*self.guards, *own) if not it.run or it.on == "before_tool"):
            # A file that is being mended is judged after the call, against what it was at first.
            mending = memory.unmended.get(guard.id, {}) if memory else {}
            seen = replace(effect, files=[file for file in effect.files if file.path not in mending])
            if not (hits := self._hits(guard, seen, memory)):
                continue
            if guard.action == "ask" and self.event.agent.can_ask and not hits[0].broke:
                self.said.questions.append(self._fired(guard, hits))
                asked.append(guard.id)
            else:
                self.said.refusals.append(self._fired(guard, hits, _CANT_ASK if guard.action == "ask" else ""))
        self.is_judged = True
        if self._follows_calls and not self.said.refusals:
            self.session.begin(call_name(self.event.fields), effect, asked)

    def _after(self) -> None:
        if not self._follows_calls:
            return
        from sprag.ratchet.hooked_session import Done

        planned = self.event.foreseen_effect()
        with self.session.remembering() as memory:
            done = self.session.end(call_name(self.event.fields), planned)
            effect = done.effect if done else planned
            if any(guard.looks_at == "trail" for guard in self.guards):
                self._follow(effect, memory.trail, exact=bool(done))
            done = done or Done(replace(planned, files=[]))
            for guard in (it for it in self.guards if it.id not in done.asked):
                reads_changes = (
                    guard.on in ("after_tool", "after_edit") if guard.run else guard.looks_at in ("texts", "paths")
                )
                if guard.commit_message:
                    self._judge_commits(guard, done, memory)
                elif reads_changes:
                    self._judge_files(guard, done.effect, memory)
            memory.trail.count_lines(lines_for(self.guards, done.effect))
            if not self.said.refusals:
                self.session.clear_others_of(done.effect.paths)

    def _follow(self, effect: Effect, trail: Trail, *, exact: bool) -> None:
        trail.note(replace(effect, command=""), None, exact=exact)
        # What git brings is no work, but it may undo the agent's own, or bring that back.
        if effect.command and any(command.brings_files for command in parse(effect.command).commands):
            for path in trail.at_first:
                now = state_of(self.session.tree.on_disk(path))
                if now == trail.at_first[path] or path not in trail.changed:
                    trail.change(path, after=now)
        status = 1 if effect.input.get("background") else self.event.agent.exit_code(self.event.fields)
        passed = passed_in(effect, status or 0)
        trail.ran(command for command in passed if any(guard.is_met_by([command]) for guard in self.guards))

    def _judge_commits(self, guard: Guard, done: "Done", memory: "Memory") -> None:
        for commit, message in zip(done.commits, done.effect.messages, strict=True):
            if hits := guard.hits(replace(done.effect, messages=[message])):
                self.said.refusals.append(self._fired(guard, hits, _TO_ASK if guard.action == "ask" else _AMEND))
                memory.commits.setdefault(guard.id, []).extend([] if guard.action == "ask" else [commit])

    def _judge_files(self, guard: Guard, effect: Effect, memory: "Memory") -> None:
        from sprag.ratchet.working_tree import keep

        mending, rest = memory.unmended.get(guard.id, {}), guard.without_the_exempt(effect)
        for path in set(effect.paths) - set(rest.paths):
            mending.pop(path, None)
        # A change that mends a file can look like the mistake, as when a protected file is put back.
        still_wrong = {hit.path for hit in self._unmended(guard, memory)} if mending and not guard.run else set()
        effect = replace(effect, files=[it for it in effect.files if it.path not in mending or it.path in still_wrong])
        if not (hits := self._hits(guard, effect, memory)):
            return
        self.said.refusals.append(self._fired(guard, hits, _TO_ASK if guard.action == "ask" else _MEND))
        if guard.action != "ask" and not hits[0].broke:
            paths = {hit.path for hit in hits}
            wrong = [file for file in effect.files if file.path in paths or (guard.run and guard.covers(file.path))]
            at_first = {file.path: keep(file.before, self.session.copies) for file in wrong}
            memory.unmended[guard.id] = at_first | memory.unmended.get(guard.id, {})

    def _stop(self) -> None:
        if not self._follows_calls:
            return
        with self.session.remembering() as memory:
            faults = [(guard, hits) for guard in self.guards if (hits := self._at_the_stop(guard, memory))]
            standing = [(it, hits) for it, hits in faults if it.action != "ask" and not hits[0].broke]
            memory.refusals = memory.refusals + 1 if self.event.fields.get("stop_hook_active") else 1
            if standing and memory.refusals <= MOST_REFUSALS:
                self.said.refusals += [_NOT_FINISHED, *(self._fired(guard, hits) for guard, hits in standing)]
            elif faults:
                self.said.notices += [f"Sprag: the agent has stopped. {guard.explain(hits)}" for guard, hits in faults]
                memory.unmended, memory.commits = {}, {}
                memory.trail.changed.clear()

    def _at_the_stop(self, guard: Guard, memory: "Memory") -> list[Hit]:
        tree, stop = self.session.tree, replace(STOP, answer=str(self.event.fields.get("last_assistant_message") or ""))
        if guard.waits_for_the_stop or guard.on == "before_stop":
            return self._hits(guard, stop, memory)
        if commits := memory.commits.get(guard.id):
            git = tree.repository
            kept = [commit for commit in commits if git.ask("merge-base", commit, "HEAD") == commit]
            return guard.hits(Effect(messages=list(map(git.message_of, kept))))
        return self._unmended(guard, memory) if guard.id in memory.unmended else []

    def _unmended(self, guard: Guard, memory: "Memory") -> list[Hit]:
        """The hits in the offending files as they are now. With none, they are forgotten."""
        from sprag.ratchet.working_tree import texts_in

        files = self.session.tree.changed(texts_in(memory.unmended[guard.id], self.session.copies))
        hits = self._hits(guard, Effect().with_files(files), memory)
        if not hits:
            del memory.unmended[guard.id]
        return hits
