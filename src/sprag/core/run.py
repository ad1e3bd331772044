"""A run: the one writer of a list of events, with the views folded from them and the set-up that it works with."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, cast

from pydantic import TypeAdapter
from typing_extensions import TypeVar

from sprag.core.effects import Effect
from sprag.core.events import Answered, Asked, Event, NoteAdded, Notice, RunResumed, RunStarted
from sprag.core.history import History, Summary
from sprag.core.messages import Call, Model, Note
from sprag.core.protocols import E, Journal, Workspace
from sprag.core.tool import Injected, Tool
from sprag.errors import UsageError
from sprag.util.schemas import tidy_schema
from sprag.util.text import Secrets, map_strings

V = TypeVar("V", bound="View")
Context = TypeVar("Context", default=Any)
Listener = Callable[[Event], None]
# True approves and False denies. Text answers a question, or denies with a reason. None leaves the run waiting.
Answer = bool | str | Answered | None
Person = Callable[[Asked], Answer | Awaitable[Answer]]
FORM = "When you have finished, reply with nothing but JSON that fits this schema: {schema}"
SMALL_RESULT = 2_000
LARGE_RESULT = 20_000


class View:
    """State folded from a run's events, one at a time, so that a step's cost doesn't grow with the run."""

    sees: ClassVar[tuple[type[Event], ...]] = ()

    def apply(self, event: Event) -> None:
        raise NotImplementedError

    @classmethod
    def read(cls, journal: Journal, run_id: str) -> Self:
        """Fold a stored run's events into a new view."""
        view = cls()
        for event in journal.read(run_id, only=cls.sees):
            view.apply(event)
        return view


@dataclass(frozen=True)
class Setup:
    """What a run works with. Layers add to it on the way in; the loop then freezes the prompt."""

    model: Model
    instructions: tuple[str, ...]
    tools: Mapping[str, Tool]
    layers: tuple[Any, ...]  # each a `Layer`, which is defined in terms of this module
    output: TypeAdapter[Any] | None = None
    name: str = ""

    @cached_property
    def schema(self) -> dict[str, Any] | None:
        """The JSON schema of the answer, if there is an output type."""
        return tidy_schema(self.output.json_schema()) if self.output else None

    @property
    def form(self) -> str:
        """The instruction that gives the answer's form."""
        return FORM.format(schema=json.dumps(self.schema)) if self.output else ""

    def adding(self, *instructions: str, tools: Iterable[Tool] = ()) -> Self:
        texts = tuple(dict.fromkeys([*self.instructions, *instructions]))
        return replace(self, instructions=texts, tools={**self.tools, **{tool.name: tool for tool in tools}})


class Run(Injected, Generic[Context]):
    """One run's state. Layers are given it, and so is a tool that has a parameter of this type.

    `context` is the caller's own object, which is never stored.
    """

    setup: Setup
    context: Context

    def __init__(
        self, id: str, journal: Journal, owner: int, listener: Listener | None = None, parent: "Run | None" = None
    ) -> None:
        self.id = id
        self.journal = journal
        self.listener = listener
        self.parent = parent
        self.workspace: Workspace | None = parent.workspace if parent else None
        self.secrets: Secrets = parent.secrets if parent else Secrets()
        self.context = cast(Context, parent.context if parent else None)
        self.read_only = False
        self.pausing = False
        # Whether a person reads each answer as it comes, and whether a check has passed the latest one.
        self.attended = self.checked = False
        # Each is called in a thread, before a change to files is recorded.
        self.before_changes: list[Listener] = []
        self.saving: Awaitable[None] | None = None
        self.starting_a_child = asyncio.Lock()  # so that children start in the order in which they were asked for
        self.person: Person | None = None
        self.history = History()
        self.summary = Summary(id)
        self._owner = owner
        self.seq = 0
        self._views: dict[type[View], View] = {}
        self._events: dict[type[Event], list[Any]] = {}
        self._types: set[str] = set()
        for event in journal.read(id):
            self._fold(event, self.summary.after(event))

    @property
    def lineage(self) -> list["Run"]:
        """This run, then its parent, and so on to the top."""
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def top(self) -> "Run":
        return self.lineage[-1]

    def call_key(self, call: Call) -> str:
        """Identify an unanswered call, or a job's. The key is unique across runs, and the same after a crash."""
        ids = [asked.id for asked in self.history.round.calls]
        return key_of_call(self.id, self.history.round.seq, ids.index(call.id) + 1 if call.id in ids else call.id)

    def effect_of(self, call: Call) -> Effect:
        """What a call sets out to do, as its tool describes it."""
        tool = self.setup.tools.get(call.name)
        return replace((tool.describe if tool else Effect)(call.name, call.input), call=call)

    def is_read_only(self, call: Call) -> bool:
        tool = self.setup.tools.get(call.name)
        return tool is not None and (tool.read_only(call.input) if callable(tool.read_only) else tool.read_only)

    async def room_for_a_result(self) -> int:
        """How many characters one result may have: about a tenth of the window."""
        window = await self.setup.model.window()
        return min(LARGE_RESULT, max(SMALL_RESULT, window * 4 // 10)) if window else LARGE_RESULT

    def folder(self, path: Path | None) -> Path:
        """A folder given relative to the workspace, or by default the workspace itself."""
        return Path(os.path.normpath(self.files.root / (path or "")))

    @property
    def files(self) -> Workspace:
        """The workspace, for code that can't do without one."""
        if self.workspace is None:
            raise UsageError("This needs a workspace. Pass workspace= to the Agent.")
        return self.workspace

    def record(self, event: Event, *, durable: bool = False) -> None:
        """Append an event. Views see exactly what was stored, so a resumed run sends the same bytes."""
        if isinstance(event, RunStarted | RunResumed) and event.attached:
            attached = tuple(replace(part, text=self.mask(part.text)) for part in event.attached)
            event = event.model_copy(update={"attached": attached})
        event = self._scrubbed(event).model_copy(
            update={"run": self.id, "seq": self.seq + 1, "time": datetime.now(UTC)}
        )
        summary = self.summary.after(event)
        self.saving = self.journal.append(event, self._owner, summary, durable=durable)
        self._fold(event, summary)
        if self.listener:
            self.listener(event)

    async def saved(self) -> None:
        """Wait until all that has been recorded is in the journal. Only in a server can it not be yet."""
        if self.saving:
            await self.saving

    def view(self, kind: type[V]) -> V:
        """The run's one instance of a view: read from the journal the first time, and kept current after."""
        if kind not in self._views:
            self._views[kind] = kind.read(self.journal, self.id) if self._has_any(kind.sees) else kind()
        return cast(V, self._views[kind])

    def events(self, kind: type[E]) -> list[E]:
        """The run's events of one type: read from the journal the first time, and kept current after."""
        if kind not in self._events:
            self._events[kind] = list(self.journal.read(self.id, only=[kind])) if self._has_any([kind]) else []
        return self._events[kind]

    def tell(self, text: str, *, source: str, topic: str | None = None) -> None:
        """Add a note for the model."""
        self.record(NoteAdded(note=Note(text, source, topic)))

    def notify(self, text: str) -> None:
        """Tell the user, unless this run has told them already."""
        if (text := self.mask(text)) not in (notice.text for notice in self.events(Notice)):
            self.record(Notice(text=text))

    def mask(self, text: str) -> str:
        """Clean text that comes from outside, and hide the secrets in it."""
        return self.secrets.mask(text, self.workspace.secrets() if self.workspace else ())

    def _scrubbed(self, event: Event) -> Event:
        with suppress(ValueError):  # Text that is not valid Unicode has no JSON.
            if self.secrets.is_clean(event.model_dump_json()):
                return event
        data = event.model_dump()
        return event if (scrubbed := map_strings(data, self.secrets.scrub)) == data else event.model_validate(scrubbed)

    def _has_any(self, kinds: Sequence[type[Event]]) -> bool:
        return any(kind is Event or kind.type_name() in self._types for kind in kinds)

    def _fold(self, event: Event, summary: Summary) -> None:
        self._types.add(event.type)
        self.seq, self.summary = event.seq, summary
        self.history.apply(event)
        if type(event) in self._events:
            self._events[type(event)].append(event)
        for view in self._views.values():
            if isinstance(event, view.sees):
                view.apply(event)


def key_of_call(run_id: str, reply: int, place: int | str) -> str:
    """Identifies a call across runs, by the `seq` of its reply and its place in that, counted from 1."""
    return f"{run_id}~{reply}.{place}"
