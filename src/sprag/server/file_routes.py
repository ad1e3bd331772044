"""The routes that show a run's changes and files, and apply the changes."""

import asyncio
import os
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import JSONResponse

from sprag.core.effects import merged
from sprag.core.events import Applied, FilesChanged
from sprag.errors import Conflict
from sprag.journal.sql import SqlJournal
from sprag.media import PDF
from sprag.server.shapes import PROBLEMS, Acceptance, Changes, Number, RunView
from sprag.server.state import ServerState
from sprag.util.text import clip, some, valid
from sprag.workers.working_copy import CONFLICT, Application, applicable, apply_to_original
from sprag.workspace.diffs import FileDiff, diffs, worth_listing
from sprag.workspace.stored_tree import StoredTree, blobs_of
from sprag.workspace.undo import RunChanges

_MOST_DIFFS = 200
_LONGEST_DIFF = 100_000
_LARGEST_PAGE = 2_000_000
Offset = Annotated[int, Query(ge=0, le=10**9)]


def add(router: APIRouter, serving: ServerState) -> None:
    journal, applying = serving.runs.journal, asyncio.Lock()

    @router.get("/api/runs/{id}/diff", responses=PROBLEMS)
    async def get_diff(id: str, event: Number | None = None, offset: Offset = 0) -> list[FileDiff]:
        """All that the run has changed, or what one `files_changed` event did.

        Every file from `offset` on is listed. After the first 200, each has a note in place of its diff.
        """
        found = await serving.session(serving.find(id).id.partition("~")[0]).diff(
            event=event, shown=range(offset, offset + _MOST_DIFFS)
        )
        files = await asyncio.to_thread(lambda: list(islice(found, offset, None)))
        return [FileDiff(file.path, file.status, valid(clip(file.diff, _LONGEST_DIFF))) for file in files]

    @router.get("/api/runs/{id}/changes", responses=PROBLEMS)
    def get_changes(id: str, offset: Offset = 0) -> Changes:
        """A page of the changes to review, each whole. Give `version` to `apply`, and exactly these are applied."""
        run = serving.session(id.partition("~")[0]).summary
        # If the run goes on meanwhile, this is too old, and so `apply` refuses it.
        version, blobs = _version(journal, run.id), blobs_of(journal, run)
        if isinstance(blobs, StoredTree):
            changes, left = applicable(journal, run.id)
        else:
            changes, left = merged(RunChanges.read(journal, run.id).since(0)), []
        files = worth_listing(changes)
        holders = {os.path.dirname(change.path) for change in changes}
        folders = [change.path for change in changes if change.of_a_folder and change.path not in holders]
        page = _a_page(diffs(blobs, files[offset : offset + _MOST_DIFFS]))
        return Changes(version=version, total=len(files), files=page, left=left, folders=folders)

    @router.get("/api/runs/{id}/media/{blob}", response_class=Response, responses=PROBLEMS)
    def get_media(id: str, blob: str) -> Response:
        """An image or a PDF of the run's, as the model was shown it."""
        source = serving.journal_of(id)
        if blob not in source.media_of(serving.find(id).id) or not (found := source.load([blob])):
            raise HTTPException(404, "The run has no such file.")
        kinds = {b"\x89": "image/png", b"\xff": "image/jpeg"}
        return Response(found[blob], media_type=kinds.get(found[blob][:1], PDF))

    @router.post("/api/runs/{id}/apply", response_model=Application, responses=PROBLEMS)
    async def apply_changes(id: str, body: Acceptance | None = None) -> Any:
        """Make the run's changes in the project. If one of those files has changed meanwhile, answer 409."""
        run, workspace = serving.find(id), serving.runs.agent.workspace
        if workspace is None or not isinstance(blobs_of(journal, run), StoredTree):
            raise Conflict("This run didn't work in a copy, so there is nothing to apply.")
        if RunView.of(run).status in ("running", "queued"):
            raise Conflict("The run is still at work. Wait for it, or cancel it.")
        async with applying, serving.session(id).claimed(run) as held:
            if body and body.version not in (None, _version(journal, run.id)):
                raise Conflict("Nothing was applied, because the changes are no longer those shown. Review them again.")
            outcome = await asyncio.to_thread(apply_to_original, held, workspace)
        if not outcome.conflicts:
            return outcome
        return JSONResponse({"detail": CONFLICT.format(paths=some(outcome.conflicts)), **asdict(outcome)}, 409)


def _version(journal: SqlJournal, run_id: str) -> int:
    return max((event.seq for event in journal.read(run_id, only=[FilesChanged, Applied])), default=0)


def _a_page(files: Iterable[FileDiff]) -> list[FileDiff]:
    page, size = [], 0
    for file in files:
        text = file.diff.encode(errors="surrogateescape").decode(errors="backslashreplace")
        page.append(FileDiff(file.path, file.status, text))
        if (size := size + len(file.diff)) > _LARGEST_PAGE:
            break
    return page
