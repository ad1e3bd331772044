"""`sprag check` on a change, and `sprag backtest --git`, on the terminal."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime

import click

from sprag.checks.guard import Guard
from sprag.cli.terminal import one_line, print_json, say
from sprag.project import Project
from sprag.ratchet.check import Finding
from sprag.ratchet.commits import Fault, is_shallow, records_in_git, why_not_in_git
from sprag.util.text import Secrets, counted

SHALLOW = "! This clone is shallow, so most commits are unheard. `git fetch --unshallow` brings them."


def skipped_in(project: Project) -> list[str]:
    return [rule.id for rule in project.rules if rule.guard and why_not_in_git(rule.guard)]


def findings_of(project: Project, faults: Sequence[Fault], *, annotate: bool) -> list[Finding]:
    """A rule that asks only warns: whoever commits or reviews is the person who decides."""
    found, secrets = [], Secrets()
    for fault in faults:
        guard, fails = fault.guard, fault.guard.action != "ask" or fault.hit.broke
        detail = secrets.mask_for_others(f"{fault.hit.evidence}\n  {guard.message}".strip())
        found.append(Finding(guard.id, "change", "failed" if fails else "warning", detail))
        if annotate:
            path = fault.hit.path and os.path.relpath(project.base / fault.hit.path, project.root)
            place = {"file": path, "line": fault.number, "title": f"Sprag: {guard.id}"}
            properties = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in place.items() if value)
            click.echo(f"::{'error' if fails else 'warning'} {properties}::{_escaped(detail)}")
    return found


def _escaped(text: str, more: str = "") -> str:
    """Text for one of GitHub's workflow commands."""
    return "".join(f"%{ord(char):02X}" if char in f"%{more}" or char < " " else char for char in text)


def backtest_commits(project: Project, guards: Sequence[Guard], span: str | None, *, as_json: bool) -> None:
    records, secrets = records_in_git(project, guards, span), Secrets()
    skipped = {it.id: why_not_in_git(it) or "a `run` guard can't be replayed" for it in guards if it.id not in records}
    hits = [
        {
            "rule": id,
            "commit": it.place,
            "time": datetime.fromtimestamp(it.time, UTC),
            "evidence": secrets.mask_for_others(it.evidence),
        }
        for id, record in records.items()
        for it in record.breaks
    ]
    counts = {id: {"chances": len(record.chances), "breaks": len(record.breaks)} for id, record in records.items()}
    if as_json:
        print_json({"hits": hits, "rules": counts, "skipped": skipped})
        return
    for id, count in counts.items():
        say(
            f"{id}: fires on {count['breaks']} of the {counted(count['chances'], 'commit')} that could break it.",
            bold=True,
        )
        for hit in (hit for hit in hits if hit["rule"] == id):
            say(f"  {hit['time']:%Y-%m-%d} {hit['commit']} {one_line(str(hit['evidence']), 140)}")
    for id, why in skipped.items():
        say(f"! {id} was skipped: {why}.", fg="yellow")
    if is_shallow(project):
        say(SHALLOW, fg="yellow")
    if not guards:
        say("There are no guards yet. `sprag adopt` drafts them.")
