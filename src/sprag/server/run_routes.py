"""The routes that start, follow and steer runs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, HTTPException, Query, Response

from sprag.checks.people import Questions
from sprag.core.events import RunEnded, RunResumed, RunStarted
from sprag.core.history import Summary
from sprag.errors import Conflict
from sprag.layers.budget import LimitReached, LimitsRaised
from sprag.ratchet.importer import import_named
from sprag.ratchet.records import SESSION_IDS
from sprag.server.shapes import PROBLEMS, Approval, Message, Number, Resumption, RunPage, RunView, Status, Submission
from sprag.server.state import ServerState
from sprag.server.streams import EventStream, frames, so_far
from sprag.util.text import valid
from sprag.workspace.stored_tree import StoredTree, blobs_of, unapplied

Key = Annotated[str, Header(max_length=255)]
_ORDERS: dict[str, Callable[[Summary], float]] = {
    "oldest": lambda run: run.started.timestamp() if run.started else 0,
    "dearest": lambda run: -(run.cost or 0),
    "longest": lambda run: -run.steps,
}


def add(router: APIRouter, serving: ServerState) -> None:
    _add_reading(router, serving)
    _add_ordering(router, serving)


def _add_reading(router: APIRouter, serving: ServerState) -> None:
    journal = serving.runs.journal

    @router.get("/api/runs", responses=PROBLEMS)
    def list_runs(
        status: Status | None = None,
        q: Annotated[
            str, Query(max_length=200, description="Words of the task, the id or the model, in any order.")
        ] = "",
        sort: Literal["newest", "oldest", "dearest", "longest"] = "newest",
        cursor: str | None = None,
        limit: Annotated[int, Query(ge=1, le=200)] = 50,
    ) -> RunPage:
        """The runs, with their tasks shortened."""
        # A run whose process died is stored as running, and shown as queued or failed.
        statuses = [status, "running"] if status in ("queued", "failed") else [status] if status else []
        last = serving.find(cursor) if cursor else None
        options: dict[str, Any] = {"search": valid(q.strip()), "statuses": statuses, "by_start": True}
        if sort == "newest":
            found = journal.runs(**serving.scope, **options, older_than=last, limit=limit + 1)
        else:
            found = sorted(journal.runs(**serving.scope, **options, limit=None), key=_ORDERS[sort])
            found = found[next((at + 1 for at, run in enumerate(found) if run.id == cursor), 0) :]
        views = [RunView.of(run, task=run.task[:300]) for run in found[:limit]]
        following = found[limit - 1].id if len(found) > limit else None
        return RunPage(runs=[view for view in views if status in (None, view.status)], next=following)

    @router.get("/api/runs/{id}", responses=PROBLEMS)
    def get_run(id: str) -> RunView:
        """One run, with its answer if it has completed, and its question if it waits."""
        if id.isprintable() and id.startswith(SESSION_IDS) and not journal.summary(id):
            import_named(journal, serving.runs.agent.project, id)
        return _detailed(serving, serving.find(id))

    @router.get("/api/runs/{id}/events", response_class=EventStream, responses=PROBLEMS)
    async def follow_run(
        id: str,
        last_event_id: Annotated[Number, Header()] = 0,
        after: Number = 0,
        follow: Annotated[bool, Query(description="If false, it ends with the events that there are now.")] = True,
        markdown: Annotated[bool, Query(description="Gives each answer as a tree of elements too.")] = False,
    ) -> EventStream:
        """The journal's events, each with its number as its id, and live text. It ends when the run does."""
        source, after = serving.journal_of(id), max(last_event_id, after)
        is_live = follow and source is journal
        batches = serving.session(id).events(after) if is_live else so_far(source, serving.find(id).id, after)
        return EventStream(frames(batches, markdown=markdown))


def _detailed(serving: ServerState, run: Summary) -> RunView:
    journal = serving.journal_of(run.id)
    details: dict[str, Any] = {"unread": [it.as_event().message for it in journal.orders(run.id) if it.message]}
    if run.status == "waiting":
        details["question"] = Questions.read(journal, run.id).pending
    elif run.status == "completed":
        details["output"] = list(journal.read(run.id, only=[RunEnded]))[-1].output
    elif run.status == "stopped":
        *_, latest = journal.read(run.id, only=[RunStarted, RunResumed, LimitReached])
        details["limit"] = latest if isinstance(latest, LimitReached) else None
    in_a_copy = run.status not in ("running", "queued") and isinstance(blobs_of(journal, run), StoredTree)
    return RunView.of(run, **details, can_apply=in_a_copy and bool(unapplied(journal, run.id)))


def _add_ordering(router: APIRouter, serving: ServerState) -> None:
    @router.post("/api/runs", status_code=201, responses={200: {"model": RunView}, **PROBLEMS})
    async def submit_run(body: Submission, response: Response, idempotency_key: Key = "") -> RunView:
        """Queue a run. A repeated `Idempotency-Key` answers 200 with the same run; a full queue answers 429."""
        run, is_new = await serving.runs.submit(body.task, idempotency_key)
        if body.replaces and (earlier := serving.runs.id_for(body.replaces)) != run.id:
            with suppress(HTTPException, Conflict):  # It never arrived, or has ended.
                await serving.session(earlier).cancel()
        response.status_code = 201 if is_new else 200
        return RunView.of(run)

    @router.post("/api/runs/{id}/messages", status_code=202, responses=PROBLEMS)
    async def send_message(id: str, body: Message, idempotency_key: Key = "") -> RunView:
        """Steer a run at its next step, answer its question, or continue one that has ended."""
        await serving.session(id).send(body.text, only_steer=body.only_steer, key=idempotency_key)
        return RunView.of(serving.find(id))

    @router.post("/api/runs/{id}/approvals", status_code=202, responses=PROBLEMS)
    async def give_approval(id: str, body: Approval) -> RunView:
        """Allow or refuse the call that the run waits on."""
        await serving.session(id).answer(body.approve, body.message, body.question, body.scope)
        return RunView.of(serving.find(id))

    @router.post("/api/runs/{id}/resume", status_code=202, responses=PROBLEMS)
    async def resume_run(id: str, body: Resumption | None = None) -> RunView:
        """Go on with a run that failed, stopped or was cancelled, with no new message."""
        limits = body.model_dump(exclude_none=True) if body else {}
        await serving.session(id).resume(LimitsRaised(**limits) if limits else None)
        return RunView.of(serving.find(id))

    @router.post("/api/runs/{id}/cancel", status_code=202, responses=PROBLEMS)
    async def cancel_run(id: str) -> RunView:
        await serving.session(id).cancel()
        return RunView.of(serving.find(id))
