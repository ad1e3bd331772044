"""The routes. Sprag's service queues, resumes and streams the reviews; its own API and dashboard are under /sprag."""

import asyncio
import csv
import io
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Response, UploadFile
from fastapi import Path as InPath
from fastapi.responses import FileResponse

from sprag import Agent
from sprag.server import Service

from .documents import MAX_UPLOAD, extract, image_of
from .library import Library
from .report import Report
from .reviewer import TASK
from .scripted import SAMPLES
from .store import Row, Store

STATIC = Path(__file__).with_name("static")
COLUMNS = ("severity", "quotation", "section", "recommendation", "place")
AT_WORK = ("queued", "running", "interrupted")
Number = Annotated[int, InPath(ge=1, le=10**9)]


def verdict(status: str, findings: int, gaps: str) -> str:
    """Only a completed review with no gap is ever called free of findings."""
    count = f"{findings} finding{'' if findings == 1 else 's'}"
    if status in AT_WORK:
        return f"Review in progress: {count} so far"
    if status != "completed":
        return f"INCOMPLETE: the review stopped early, after {count}"
    if gaps:
        return f"Partly reviewed: {count}"
    return f"Reviewed: {count if findings else 'the agent found no risk'}"


def place_of(finding: Row, report: Report) -> str:
    if finding["picture"]:
        return f"{report.pictures[finding['picture'] - 1].name}, as the model read it from the image"
    return f"page {page}" if (page := report.page_at(finding["starts"])) else ""


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text


def create(agent: Agent, store: Store, library: Library, *, scripted: bool, invented: bool) -> tuple[Service, FastAPI]:
    service = Service(agent, concurrency=8)
    routes, pages = service.closed_router(max_body=MAX_UPLOAD), service.closed_router(token=False)
    resuming = asyncio.Lock()

    def described(review: Row, report: Row) -> Row:
        run, count = service.summary(review["id"]), len(store.findings(review["id"]))
        status, gaps = run.status if run else "failed", "\n".join(filter(None, [report["warning"], review["gaps"]]))
        said = verdict(status, count, gaps) + (" (scripted)" if run and run.model == "scripted" else "")
        ending = {"reason": run.reason if run else "Its run is gone.", "started": run and run.started}
        return {"id": review["id"], "status": status, "verdict": said, "gaps": gaps, **ending}

    def with_reviews(report: Row) -> Row:
        return report | {"reviews": [described(review, report) for review in store.reviews(report["id"])]}

    def found(id: int) -> Row:
        for report in store.reports():
            if report["id"] == id:
                return with_reviews(report)
        raise HTTPException(404, "There is no such report.")

    def review_of(id: int, review: str | None) -> Row:
        for each in found(id)["reviews"]:
            if review in (None, each["id"]):
                report = store.report(id)
                findings = [finding | {"place": place_of(finding, report)} for finding in store.findings(each["id"])]
                return each | {"findings": findings}
        raise HTTPException(404, "There is no such review.")

    def add(name: str, data: bytes) -> int:
        return store.add_report(name, extract(name, data), data)

    @routes.get("/api/reports")
    def list_reports() -> Row:
        reports = [with_reviews(report) for report in store.reports()]
        return {"reports": reports, "model": agent.setup.model.name, "scripted": scripted, "invented": invented}

    @routes.post("/api/reports", status_code=201)
    def upload(file: UploadFile) -> Row:
        return found(add(" ".join((file.filename or "report.txt").split())[-200:], file.file.read()))

    @routes.post("/api/samples", status_code=201)
    async def add_samples() -> Row:
        present = {report["name"]: report["id"] for report in store.reports()}
        ids = [present.get(path.name) or add(path.name, path.read_bytes()) for path in sorted(SAMPLES.iterdir())]
        return found(ids[-2])

    @routes.get("/api/reports/{id}")
    def get_report(id: Number) -> Any:
        """Its text, as the agent reads it."""
        found(id)
        return store.report(id)

    @routes.delete("/api/reports/{id}", status_code=204)
    def remove(id: Number) -> None:
        reviews = found(id)["reviews"]
        if any(review["status"] in AT_WORK for review in reviews):
            raise HTTPException(409, "Stop the review first.")
        for review in reviews:
            agent.journal.delete(review["id"])
        store.remove_report(id)

    @routes.get("/api/reports/{id}/pictures/{number}")
    def get_picture(id: Number, number: Number) -> Response:
        for picture in get_report(id).pictures[number - 1 : number]:
            return Response(image_of(picture, store.file(id)), media_type="image/png")
        raise HTTPException(404, "There is no such picture.")

    @routes.post("/api/reports/{id}/review", status_code=202)
    async def start_review(id: Number) -> Row:
        """Start a review, unless one is at work. Pressing twice starts one."""
        report = found(id)
        latest = next(iter(report["reviews"]), {"id": None, "status": None})
        if latest["status"] not in AT_WORK:
            run = await service.submit(TASK.format(**report), key=f"{id} after {latest['id']}")
            store.add_review(id, run.id)
        return review_of(id, None)

    @routes.post("/api/reports/{id}/reviews/{review}/resume", status_code=202)
    async def resume_review(id: Number, review: str) -> Row:
        """Go on with a review that stopped early. Pressing twice resumes it once."""
        async with resuming:
            if review_of(id, review)["status"] in ("stopped", "failed", "cancelled"):
                await service.send(review, "Go on with the review from where it stopped.")
        return review_of(id, review)

    @routes.get("/api/reports/{id}/reviews/{review}")
    def get_review(id: Number, review: str) -> Row:
        return review_of(id, review)

    @routes.get("/api/sections/{id:path}")
    def get_section(id: str) -> Any:
        if section := library.get(id):
            return section
        raise HTTPException(404, "The code that is loaded now has no such section.")

    @routes.get("/api/reports/{id}/findings.csv")
    def export(id: Number, review: str | None = None) -> Response:
        """Each row carries the verdict, and with no finding there is one row for it, so that it can't get lost."""
        chosen, name, text = review_of(id, review), found(id)["name"], io.StringIO()
        rows = [[finding[column] for column in COLUMNS] for finding in chosen["findings"]] or [[""] * len(COLUMNS)]
        state = f"{chosen['verdict']}. {chosen['gaps']}".strip()
        csv.writer(text).writerows(
            [["report", "review", *COLUMNS], *([inert(cell) for cell in (name, state, *row)] for row in rows)]
        )
        return Response(text.getvalue().encode("utf-8-sig"), media_type="text/csv")

    @pages.get("/")
    def page() -> Response:
        return FileResponse(STATIC / "index.html")

    @pages.get("/review.{kind}")
    def asset(kind: str) -> Response:
        return FileResponse(STATIC / ("review.css" if kind == "css" else "review.js"))

    app = FastAPI(title="Compliance review", openapi_url=None)
    app.include_router(service.router, prefix="/sprag")
    app.include_router(routes)
    app.include_router(pages)
    return service, app
