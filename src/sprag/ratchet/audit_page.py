"""An audit as one page, which loads nothing and runs nothing."""

import re
from collections.abc import Iterable
from datetime import date
from html import escape
from importlib.resources import files

from sprag.ratchet.adopt import Counts
from sprag.ratchet.audit import NO_VERDICT, Audit, AuditedRule, Lead
from sprag.util.text import counted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_SHOWN_AT_FIRST = 6


class _Html(str):
    """Markup. Any other string that goes into a tag is text."""


def _tag(spec: str, *parts: str | Iterable[str], style: str = "") -> _Html:
    name, *classes = spec.split(".")
    flat = [it for part in parts for it in ([part] if isinstance(part, str) else part)]
    attributes = "".join(
        f' {key}="{value}"' for key, value in (("class", " ".join(classes)), ("style", style)) if value
    )
    return _Html(f"<{name}{attributes}>{''.join(it if isinstance(it, _Html) else escape(it) for it in flat)}</{name}>")


def _prose(text: str) -> list[str]:
    return [
        _tag("code", part) if index % 2 else part.replace("**", "")
        for index, part in enumerate(re.split(r"`([^`]+)`", text))
    ]


def _day(time: int) -> str:
    return str(date.fromtimestamp(time))


def page(audit: Audit) -> str:
    breaks = sum(rule.breaks for rule in audit.rules)
    figures = [
        f"{counted(audit.tokens, 'token')} of instructions on every turn",
        f"{counted(breaks, 'break')} of {counted(len(audit.rules), 'checkable rule')}",
        f"{counted(audit.stale_lines, 'line')} naming something that is gone",
        f"{counted(len(audit.corrections), 'time')} that someone stepped in",
    ]
    more = f"{counted(audit.unguarded, 'more line')} could not be checked without a drafted guard: see `sprag adopt`. "
    rest = audit.corrections[_SHOWN_AT_FIRST:]
    body = _tag(
        "main",
        _tag("p.quiet", f"Sprag audit · {date.today()}"),
        _tag("h1", f"How agents keep the rules of {audit.project}"),
        _tag("p.quiet", audit.source),
        _tag(
            "div.figures",
            (_tag("div", _tag("b", figure), words) for figure, words in (it.split(" ", 1) for it in figures)),
        ),
        _section("Rules, counted from when each was written", map(_rule, audit.rules)),
        _tag("p.quiet", _prose((more if audit.unguarded else "") + NO_VERDICT)),
        _section(
            "Lines that name something that is gone",
            (_row(f"{it.file}:{it.line}", _tag("code", it.name), f": {it.why}") for it in audit.stale),
        ),
        _section(
            "Failures that recur",
            (
                _row(f"{counted(it.runs, 'session')}, {it.times} times", _tag("code", it.example))
                for it in audit.failures
            ),
        ),
        _section("Where someone stepped in", map(_correction, audit.corrections[:_SHOWN_AT_FIRST])),
        [_tag("details", _tag("summary", f"{len(rest)} more"), map(_correction, rest))] if rest else [],
    )
    head = _tag(
        "head",
        _Html(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        _Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        _tag("title", f"Audit of {audit.project}"),
        _tag("style", _Html(files("sprag.ratchet").joinpath("audit.css").read_text(encoding="utf-8"))),
    )
    return f'<!doctype html>\n<html lang="en">{head}{_tag("body", body)}</html>\n'


def _section(title: str, parts: Iterable[str]) -> list[str]:
    return [_tag("section", _tag("h2", title), found)] if (found := list(parts)) else []


def _row(label: str, *parts: str) -> _Html:
    return _tag("div.row", _tag("span.quiet", label), _tag("span", parts))


def _rule(rule: AuditedRule) -> _Html:
    facts = [f"{rule.file}:{rule.line}" if rule.file else "", f"since {_day(rule.since)}" if rule.since else ""]
    facts += [f"{rule.tokens} tokens a turn" if rule.tokens else "", "guarded" if rule.adopted else "not guarded yet"]
    tallies = [_tally(counts, words) for counts, words in rule.tallies] or [_tag("p.quiet", "It has not come up.")]
    return _tag(
        "article",
        _tag("h3", rule.id),
        _tag("p", _prose(rule.text)),
        _tag("p.quiet", " · ".join(filter(None, facts))),
        tallies,
    )


def _tally(counts: Counts, words: str) -> _Html:
    bar = _tag("div.bar", _tag("i", style=f"width:{100 * counts.breaks / counts.chances:.1f}%"))
    rows = [
        _row(f"{_day(it.time)} {it.place}{f' step {it.step}' if it.step else ''}", it.evidence)
        for it in counts.examples
    ]
    examples = [_tag("details", _tag("summary", "The latest"), rows)] if rows else []
    return _tag("div", _tag("b.bad" if counts.breaks else "b", f"Broken in {words}"), bar, examples)


def _correction(lead: Lead) -> _Html:
    when = f"{_day(lead.time)} · {lead.how}"
    said = [_tag("blockquote", lead.said)] if lead.said else []
    return _tag(
        "article",
        _tag("p.quiet", when, [" at ", _tag("code", lead.doing)] if lead.doing else []),
        said,
        _tag("pre", lead.learn),
    )
