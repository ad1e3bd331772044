"""A run: the one writer of a list of events, and the views folded from them."""

import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from sprag.core.errors import UsageError
from sprag.core.events import Event, NoteAdded, Notice
from sprag.core.history import History, Summary, View
from sprag.core.masking import Secrets
from sprag.core.messages import Call, Note
from sprag.core.protocols import Journal, Workspace
from sprag.core.text import map_strings

if TYPE_CHECKING:
    from sprag.core.layer import Setup
    from sprag.core.people import Person

V = TypeVar("V", bound=View)
Listener = Callable[[Event], None]


class Run:
    """What layers get, and tools that have a parameter of this type."""

    setup: "Setup"

    def __init__(
        self, id: str, journal: Journal, owner: int, listener: Listener | None = None, parent: "Run | None" = None
    ) -> None:
        self.id = id
        self.journal = journal
        self.listener = listener
        self.parent = parent
        self.workspace: Workspace | None = parent.workspace if parent else None
        self.secrets: Secrets = parent.secrets if parent else Secrets()
        self.checkpointing: bool = parent.checkpointing if parent else False
        self.read_only = False
        self.pausing = False
        self.before_recording: list[Listener] = []
        self.person: Person | None = None
        self.history = History()
        self.summary = Summary(id)
        self._owner = owner
        self.seq = 0
        self._views: dict[type[View], View] = {}
        for event in journal.read(id):
            self._fold(event, self.summary.after(event))

    @property
    def lineage(self) -> list["Run"]:
        """This run, then its parent, and so on to the top."""
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def top(self) -> "Run":
        return self.lineage[-1]

    def place(self, call: Call) -> str:
        """A name for an unanswered call that no other call of any run has, and that a crash doesn't change."""
        ids = [asked.id for asked in self.history.round.calls]
        return f"{self.id}~{self.history.round.seq}.{ids.index(call.id) + 1}"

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
        data = event.model_dump()
        if (scrubbed := map_strings(data, self.secrets.scrub)) != data:
            event = event.model_validate(scrubbed)
        event = event.model_copy(update={"run": self.id, "seq": self.seq + 1, "time": datetime.now(UTC)})
        summary = self.summary.after(event)
        for prepare in self.before_recording:
            prepare(event)
        self.journal.append(event, self._owner, summary, durable=durable)
        self._fold(event, summary)
        if self.listener:
            self.listener(event)

    def view(self, kind: type[V]) -> V:
        """The run's one instance of a view: read from the journal the first time, and kept current after."""
        if kind not in self._views:
            self._views[kind] = kind.read(self.journal, self.id)
        return cast(V, self._views[kind])

    def tell(self, text: str, *, source: str, topic: str | None = None) -> None:
        """Add a note for the model."""
        self.record(NoteAdded(note=Note(text, source, topic)))

    def notify(self, text: str) -> None:
        """Tell the user, unless this run has told them already."""
        if (text := self.mask(text)) not in self.view(_Notices).given:
            self.record(Notice(text=text))

    def mask(self, text: str) -> str:
        """Clean text that comes from outside, and hide the secrets in it."""
        return self.secrets.mask(text, self.workspace.secrets() if self.workspace else {})

    def _fold(self, event: Event, summary: Summary) -> None:
        self.seq, self.summary = event.seq, summary
        self.history.apply(event)
        for view in self._views.values():
            if isinstance(event, view.sees):
                view.apply(event)


class _Notices(View):
    sees = (Notice,)

    def __init__(self) -> None:
        self.given: set[str] = set()

    def apply(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.given.add(event.text)
