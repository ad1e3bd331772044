"""The routes that start, follow and steer runs."""

import asyncio
from dataclasses import asdict
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Query, Response
from fastapi.responses import JSONResponse

from sprag.checks.people import Questions
from sprag.core.events import RunEnded
from sprag.core.history import Summary
from sprag.errors import Conflict
from sprag.media import PDF
from sprag.server.shapes import PROBLEMS, Approval, Message, Number, RunPage, RunView, Status, Submission
from sprag.server.state import ServerState
from sprag.server.streams import EventStream, frames
from sprag.util.text import clip, some, valid
from sprag.workers.working_copy import Application, apply_to_original
from sprag.workspace.diffs import FileDiff
from sprag.workspace.stored_tree import StoredTree, blobs_of, unapplied

_MOST_DIFFS = 200
_LONGEST_DIFF = 100_000


def add(router: APIRouter, serving: ServerState) -> None:
    _add_reading(router, serving)
    _add_ordering(router, serving)
    _add_files(router, serving)


def _add_reading(router: APIRouter, serving: ServerState) -> None:
    journal = serving.runs.journal

    @router.get("/api/runs", responses=PROBLEMS)
    async def list_runs(
        status: Status | None = None,
        q: Annotated[str, Query(max_length=200, description="Words of the task, the id or the model.")] = "",
        cursor: str | None = None,
        limit: Annotated[int, Query(ge=1, le=200)] = 50,
    ) -> RunPage:
        """The runs, newest first, with their tasks shortened."""
        # A run whose process died is stored as running, and shown as queued or failed.
        statuses = [status, "running"] if status in ("queued", "failed") else [status] if status else []
        last = serving.find(cursor) if cursor else None
        options: dict[str, Any] = {"search": valid(q.strip()), "statuses": statuses, "older_than": last}
        found = journal.runs(**serving.scope, **options, by_start=True, limit=limit + 1)
        views = [RunView.of(run, task=run.task[:300]) for run in found[:limit]]
        following = found[limit - 1].id if len(found) > limit else None
        return RunPage(runs=[view for view in views if status in (None, view.status)], next=following)

    @router.get("/api/runs/{id}", responses=PROBLEMS)
    async def get_run(id: str) -> RunView:
        """One run, with its answer if it has completed, and its question if it waits."""
        return _detailed(serving, serving.find(id))

    @router.get("/api/runs/{id}/events", response_class=EventStream, responses=PROBLEMS)
    async def follow_run(id: str, last_event_id: Annotated[Number, Header()] = 0, after: Number = 0) -> EventStream:
        """The journal's events, each with its number as its id, and live text. It ends when the run does."""
        return EventStream(frames(serving.session(id).events(max(last_event_id, after))))


def _detailed(serving: ServerState, run: Summary) -> RunView:
    journal = serving.runs.journal
    question = Questions.read(journal, run.id).pending if run.status == "waiting" else None
    output = list(journal.read(run.id, only=[RunEnded]))[-1].output if run.status == "completed" else None
    in_a_copy = run.status not in ("running", "queued") and isinstance(blobs_of(journal, run), StoredTree)
    return RunView.of(run, output=output, question=question, can_apply=in_a_copy and bool(unapplied(journal, run.id)))


def _add_ordering(router: APIRouter, serving: ServerState) -> None:
    @router.post("/api/runs", status_code=201, responses={200: {"model": RunView}, **PROBLEMS})
    async def submit_run(
        body: Submission, response: Response, idempotency_key: Annotated[str, Header(max_length=255)] = ""
    ) -> RunView:
        """Queue a run. A repeated `Idempotency-Key` answers 200 with the same run; a full queue answers 429."""
        run, is_new = await serving.runs.submit(body.task, idempotency_key)
        response.status_code = 201 if is_new else 200
        return RunView.of(run)

    @router.post("/api/runs/{id}/messages", status_code=202, responses=PROBLEMS)
    async def send_message(id: str, body: Message) -> RunView:
        """Steer a run at its next step, answer its question, or continue one that has ended."""
        await serving.session(id).send(body.text)
        return RunView.of(serving.find(id))

    @router.post("/api/runs/{id}/approvals", status_code=202, responses=PROBLEMS)
    async def give_approval(id: str, body: Approval) -> RunView:
        """Allow or refuse the call that the run waits on."""
        await serving.session(id).answer(body.approve, body.message, body.question, body.scope)
        return RunView.of(serving.find(id))

    @router.post("/api/runs/{id}/resume", status_code=202, responses=PROBLEMS)
    async def resume_run(id: str) -> RunView:
        """Go on with a run that failed or was cancelled, with no new message."""
        await serving.session(id).resume()
        return RunView.of(serving.find(id))

    @router.post("/api/runs/{id}/cancel", status_code=202, responses=PROBLEMS)
    async def cancel_run(id: str) -> RunView:
        await serving.session(id).cancel()
        return RunView.of(serving.find(id))


def _add_files(router: APIRouter, serving: ServerState) -> None:
    journal, applying = serving.runs.journal, asyncio.Lock()

    @router.get("/api/runs/{id}/diff", responses=PROBLEMS)
    async def get_diff(
        id: str, event: Number | None = None, offset: Annotated[int, Query(ge=0, le=10**9)] = 0
    ) -> list[FileDiff]:
        """All that the run has changed, or what one `files_changed` event did.

        Every file from `offset` on is listed. After the first 200, each has a note in place of its diff.
        """
        found = await serving.session(serving.find(id).id.partition("~")[0]).diff(
            event=event, shown=range(offset, offset + _MOST_DIFFS)
        )
        files = await asyncio.to_thread(lambda: list(islice(found, offset, None)))
        return [FileDiff(file.path, file.status, valid(clip(file.diff, _LONGEST_DIFF))) for file in files]

    @router.get("/api/runs/{id}/media/{blob}", response_class=Response, responses=PROBLEMS)
    async def get_media(id: str, blob: str) -> Response:
        """An image or a PDF of the run's, as the model was shown it."""
        if blob not in journal.media_of(serving.find(id).id) or not (found := journal.load([blob])):
            raise HTTPException(404, "The run has no such file.")
        kinds = {b"\x89": "image/png", b"\xff": "image/jpeg"}
        return Response(found[blob], media_type=kinds.get(found[blob][:1], PDF))

    @router.post("/api/runs/{id}/apply", response_model=Application, responses=PROBLEMS)
    async def apply_changes(id: str) -> Any:
        """Make the run's changes in the project. If one of those files has changed meanwhile, answer 409."""
        run, workspace = serving.find(id), serving.runs.agent.workspace
        if workspace is None or not isinstance(blobs_of(journal, run), StoredTree):
            raise Conflict("This run didn't work in a copy, so there is nothing to apply.")
        if RunView.of(run).status in ("running", "queued"):
            raise Conflict("The run is still at work. Wait for it, or cancel it.")
        async with applying, serving.session(id).claimed(run) as held:
            outcome = await asyncio.to_thread(apply_to_original, held, workspace)
        if not outcome.conflicts:
            return outcome
        detail = f"Nothing was applied, because these files have changed in the project: {some(outcome.conflicts)}."
        return JSONResponse({"detail": detail, **asdict(outcome)}, 409)
