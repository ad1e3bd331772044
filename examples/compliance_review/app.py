"""The routes. Sprag's service queues, resumes and streams the reviews; its own API and dashboard are under /sprag."""

import csv
import io
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Response, UploadFile
from fastapi import Path as InPath
from fastapi.responses import FileResponse

from sprag import Agent
from sprag.server import Service

from .documents import MAX_UPLOAD, extract
from .library import Library
from .reviewer import TASK
from .scripted import SAMPLES
from .store import Store

STATIC = Path(__file__).with_name("static")
COLUMNS = ("severity", "quotation", "section", "recommendation")
ReportId = Annotated[int, InPath(ge=1, le=10**9)]


def verdict(status: str, findings: int, warning: str) -> str:
    """Only a completed review of a wholly readable report is ever called free of findings."""
    count = f"{findings} finding{'s' * (findings != 1)}"
    if status == "completed":
        return (
            f"Partly reviewed: {count}" if warning else f"Reviewed: {count if findings else 'the agent found no risk'}"
        )
    if status in ("queued", "running", "interrupted"):
        return f"Review in progress: {count} so far"
    return "Not reviewed" if status == "new" else f"INCOMPLETE: the review stopped early, after {count}"


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text


def create(agent: Agent, store: Store, library: Library, *, scripted: bool, invented: bool) -> tuple[Service, FastAPI]:
    service = Service(agent, concurrency=8)
    routes, pages = service.closed_router(max_body=MAX_UPLOAD), service.closed_router(token=False)

    def described(report: dict[str, Any]) -> dict[str, Any]:
        run = service.summary(report["review"]) if report["review"] else None
        findings, status = store.findings(report["review"]), run.status if run else "new"
        said = verdict(status, len(findings), report["warning"]) + " (scripted)" * bool(run and run.model == "scripted")
        own = {key: report[key] for key in ("id", "name", "warning", "review")}
        return own | {"status": status, "reason": run.reason if run else "", "verdict": said, "findings": findings}

    def found(id: int) -> dict[str, Any]:
        if report := store.report(id):
            return described(report)
        raise HTTPException(404, "There is no such report.")

    @routes.get("/api/reports")
    def list_reports() -> dict[str, Any]:
        reports = [described(report) for report in store.reports()]
        return {"reports": reports, "model": agent.setup.model.name, "scripted": scripted, "invented": invented}

    @routes.post("/api/reports", status_code=201)
    def upload(file: UploadFile) -> dict[str, Any]:
        name = " ".join((file.filename or "report.txt").split())[-200:]
        return found(store.add_report(name, *extract(name, file.file.read())))

    @routes.post("/api/samples", status_code=201)
    def add_samples() -> dict[str, Any]:
        ids = [
            store.add_report(path.name, *extract(path.name, path.read_bytes())) for path in sorted(SAMPLES.iterdir())
        ]
        return found(ids[-2])

    @routes.post("/api/reports/{id}/review", status_code=202)
    async def review(id: ReportId) -> dict[str, Any]:
        """Start a review, or resume one that stopped early. Pressing twice starts one."""
        report = found(id)
        if report["status"] in ("new", "completed"):
            run = await service.submit(TASK.format(**report), key=f"{id} after {report['review']}")
            store.set_review(id, run.id)
        elif report["status"] in ("stopped", "failed", "cancelled"):
            await service.send(report["review"], "Go on with the review from where it stopped.")
        return found(id)

    @routes.get("/api/sections/{id}")
    def section(id: str) -> Any:
        return library.get(id) or Response(status_code=404)

    @routes.get("/api/reports/{id}/findings.csv")
    def export(id: ReportId) -> Response:
        """Each row carries the verdict, and with no finding there is one row for it, so that it can't get lost."""
        report, text = found(id), io.StringIO()
        rows = [[finding[column] for column in COLUMNS] for finding in report["findings"]] or [[""] * len(COLUMNS)]
        state = f"{report['verdict']}. {report['warning']}".strip()
        csv.writer(text).writerows(
            [["report", "review", *COLUMNS], *([inert(c) for c in (report["name"], state, *row)] for row in rows)]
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
