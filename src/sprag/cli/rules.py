"""The commands that make and keep rules."""

import os
import sys
from pathlib import Path
from typing import IO, Any

import click

from sprag.cli import options
from sprag.cli.terminal import one_line, print_json, say

_MARKS = {"passed": ("✓", "green"), "warning": ("!", "yellow"), "failed": ("✗", "red")}
_transcripts = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("transcripts", required=False, type=_transcripts)
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Also write a page.")
@options.as_json
def audit(transcripts: Path | None, html: Path | None, as_json: bool) -> None:
    """Show what your instructions cost, and how agents have kept them. It needs no key, and nothing leaves the machine.

    It reads git's history, and the project's sessions in Claude Code, Codex, Gemini CLI and Sprag. With TRANSCRIPTS,
    it reads the sessions there.
    """
    from sprag.cli.audit import any_journal, progress, show_audit
    from sprag.ratchet.audit import audit
    from sprag.ratchet.audit_page import page

    with any_journal() as journal, progress() as show:
        found = audit(journal, options.find_project(), transcripts, show)
    if as_json:
        print_json(found)
    else:
        show_audit(found)
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(page(found), encoding="utf-8")
        say(f"Wrote {html}. It quotes commands and your messages, so read it before you share it.", err=True)


@click.command()
@click.option("--list", "lists", is_flag=True, help="Only list the lines, for whoever will draft.")
@click.option("--drafts", "drafts_file", type=click.Path(path_type=Path), metavar="FILE", help="Prove these drafts.")
@click.option("--no-model", "by_patterns", is_flag=True, help="Draft by patterns alone, even if there is a model.")
@click.option("--transcripts", type=_transcripts, help="Prove on these, in place of the project's own.")
@click.option("--yes", is_flag=True, help="Save those that were proved, without asking.")
@options.model
@options.as_json
def adopt(lists: bool, as_json: bool, **how: Any) -> None:
    """Give guards to the lines of your instruction files, each proved on the project's own history."""
    from sprag.cli.audit import adopt_rules, any_journal, list_lines

    if lists:
        list_lines(options.find_project(), as_json=as_json)
    else:
        with any_journal() as journal:
            adopt_rules(journal, options.find_project(), as_json=as_json, **how)


@click.command()
@options.run_name
@click.argument("complaint", metavar='["WHAT WENT WRONG"]', default="")
@click.option("--id", default="", help="The name of the rule and its case.")
@click.option("--rule", default="", metavar="TEXT", help="The line for AGENTS.md. With --id, no model is needed.")
@click.option("--line", default="", metavar="FILE:NUMBER", help="Tie the rule to a line that says it already.")
@click.option("--adds", metavar="REGEX", help="Guard against added lines that match.")
@click.option("--removes", metavar="REGEX", help="Guard against the loss of lines that match.")
@click.option("--files", metavar="GLOB", multiple=True, help="The files that the guard is about.")
@click.option("--command", metavar="REGEX", help="Guard against shell commands that match.")
@click.option("--protects", metavar="GLOB", multiple=True, help="Guard against any change to these files.")
@click.option("--requires", metavar="REGEX", help="Require a matching command to pass after the files change.")
@click.option("--before", metavar="REGEX", help='When --requires is due: "stop", the default, or a matching command.')
@click.option("--changes-with", metavar="GLOB", multiple=True, help="Require one of these to change with the files.")
@click.option("--commit-message", metavar="REGEX", help="Require each commit's message to match.")
@click.option("--unless", metavar="REGEX", help="A matching command may do it, as a generator may.")
@click.option("--action", type=click.Choice(["block", "ask"]), help="With ask, a person decides. Default: block.")
@click.option("--run", metavar="COMMAND", help="Guard with a command that fails on the mistake; needs --on.")
@click.option("--on", metavar="POINT", help="The hook point of --run, such as after_edit.")
@click.option("--step", type=int, help="The step of the mistake. Default: the first that the guard fires on.")
@click.option("--allow", multiple=True, metavar="TEXT", help="A line, command or path that the guard must allow.")
@click.option("--block", multiple=True, metavar="TEXT", help="One that it must block.")
@click.option("--check", default="", metavar="COMMAND", help="Passes if a rerun of the case did the task.")
@click.option("--include", multiple=True, metavar="GLOB", help="Untracked files that the case needs.")
@click.option("--keep", is_flag=True, help="A safety rule, never proposed for removal.")
@click.option("--case-only", is_flag=True, help="Keep the run as a case, with no rule.")
@click.option("--reproduce", is_flag=True, help="Afterwards, fork the case until the model repeats the mistake.")
@click.option("--yes", is_flag=True, help="Save without asking.")
@options.model
@options.as_json
def learn(
    run_name: str,
    complaint: str,
    case_only: bool,
    reproduce: bool,
    yes: bool,
    model: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Turn a run's mistake into a line of AGENTS.md, a guard and a case."""
    from sprag.checks.guard import KEYS
    from sprag.cli.foreground import find_run
    from sprag.cli.learn import learn_from
    from sprag.ratchet.learn import Proposal

    guard = {key: value for key in KEYS if (value := given.pop(key, None))}
    for key in guard.keys() & {"files", "protects", "changes_with"}:
        guard[key] = guard[key][0] if len(guard[key]) == 1 else list(guard[key])
    if case_only and (guard or given["rule"] or given["line"]):
        raise click.UsageError("--case-only takes no rule or guard.")
    journal = options.the_journal()
    run = find_run(journal, run_name)
    if case_only and not given["id"]:
        given["id"] = f"run-{run.id}".replace(".", "-").replace(":", "-").replace("@", "-")[:64]
    proposal = Proposal(incident=complaint, guard=guard, **given)
    drafted = not (case_only or (proposal.id and (proposal.rule or proposal.line)))
    learn_from(journal, run, proposal, drafted=drafted, model=model, yes=yes, reproduce=reproduce, as_json=as_json)


@click.command()
@click.option(
    "--junit",
    type=click.Path(dir_okay=False, allow_dash=True),
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write a JUnit report; with no FILE, to stdout.",
)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--diff", "base", metavar="BASE", help="Apply the guards to all that has changed since BASE.")
@click.option("--staged", is_flag=True, help="Apply them to what is staged.")
@click.option("--message", type=click.File("rb"), metavar="FILE", help="Apply them to a commit's message.")
@options.as_json
def check(
    junit: str | None, strict: bool, base: str | None, staged: bool, message: IO[bytes] | None, as_json: bool
) -> None:
    """Prove that each incident is still blocked and each example judged rightly; or hold a change to the guards.

    It calls no model.
    """
    from sprag.cli.changes import findings_of, skipped_in
    from sprag.ratchet import check, commits
    from sprag.util.text import as_text, counted

    project, is_a_change = options.find_project(), base is not None or staged or message
    faults = [
        *(commits.faults_since(project, base) if base is not None else []),
        *(commits.faults_staged(project) if staged else []),
        *(commits.faults_in_message(project, as_text(message.read())) if message else []),
    ]
    annotate = os.environ.get("GITHUB_ACTIONS") == "true" and not as_json and junit != "-"
    found = findings_of(project, faults, annotate=annotate) if is_a_change else check.check(project)
    counts = {status: sum(result.status == status for result in found) for status in _MARKS}
    if junit:
        Path(junit).parent.mkdir(parents=True, exist_ok=True)
        with click.open_file(junit, "wb") as file:
            file.write(check.junit(found))
    if as_json:
        print_json({"checks": found, **counts})
    elif junit != "-":
        for result in found:
            mark, colour = _MARKS[result.status]
            say(": ".join(filter(None, [f"{mark} {result.subject}", result.name, result.detail])), fg=colour)
        if not is_a_change:
            warnings = counted(counts["warning"], "warning")
            say(f"{counts['passed']} hold, {counts['failed']} don't, {warnings}.", bold=True)
        elif base is not None and not found:
            say("No guard fires on this change.")
        if base is not None and (skipped := skipped_in(project)):
            say(f"Not judged, since a change doesn't show which commands ran: {', '.join(skipped)}.", dim=True)
    sys.exit(1 if counts["failed"] or (strict and counts["warning"]) else 0)


@click.command()
@click.option("--rule", metavar="ID", help="Only this rule's guard.")
@click.option(
    "--git", "span", is_flag=False, flag_value="", metavar="[RANGE]", help="In commits. Default: the last 500."
)
@options.as_json
def backtest(rule: str | None, span: str | None, as_json: bool) -> None:
    """Show where the guards would have fired in this project's past runs, or in its commits."""
    from sprag.cli.changes import backtest_commits
    from sprag.cli.learn import show_backtest
    from sprag.ratchet.backtest import backtest
    from sprag.ratchet.rules import find_rule

    project = options.find_project()
    rules = [find_rule(project, rule)] if rule else project.rules
    guards = [each.guard for each in rules if each.guard]
    if span is not None:
        backtest_commits(project, guards, span or None, as_json=as_json)
    else:
        (print_json if as_json else show_backtest)(backtest(options.the_journal(), project, guards))


@click.group(invoke_without_command=True)
@options.as_json
@click.pass_context
def rules(context: click.Context, /, as_json: bool) -> None:
    """List the rules, each with its incident, firings, cost and verdicts."""
    if context.invoked_subcommand:
        return
    from sprag.ratchet.rules import rule_statuses

    found = rule_statuses(options.the_journal(), options.find_project())
    if as_json:
        print_json({"rules": found})
        return
    if not found:
        say(
            "There are no rules yet. `sprag audit` shows how your instructions are kept, and `sprag adopt` guards them."
        )
        say('After a new mistake, run: sprag learn last "what went wrong"')
    for rule in found:
        line = rule.line or ("line retired" if rule.retired else "no line")
        say(f"{rule.id}{' (keep)' if rule.keep else ''}: {line}", bold=True)
        age = "age unknown" if rule.age_days is None else f"{rule.age_days} days old"
        last = f", last on {rule.last_firing.astimezone():%Y-%m-%d}" if rule.last_firing else ""
        say(f"  {age} · guard: {rule.guard or 'none'} · firings: {rule.firings}{last} · ~{rule.tokens} tokens a turn")
        say(f"  incident: {one_line(rule.incident, 200) or 'none'}")
        for model, verdict in rule.verdicts.items():
            say(f"  {model}: {verdict['verdict']} ({verdict['time'][:10]})")


@rules.command()
@click.argument("id")
@click.option("--guard", is_flag=True, help="Remove the guard too.")
def retire(id: str, guard: bool) -> None:
    """Remove a rule's line from AGENTS.md, which is what costs tokens. Its case stays."""

    from sprag.ratchet.rules import retire

    say(retire(options.find_project(), id, guard=guard))


@click.command("import")
@click.argument("path", required=False, type=click.Path(path_type=Path))
@options.as_json
def import_(path: Path | None, as_json: bool) -> None:
    """Read transcripts of Claude Code, Codex or Gemini CLI into this project's runs. Default: those of this project."""
    from sprag.ratchet.importer import import_transcript
    from sprag.ratchet.transcripts import find_transcripts

    journal, root = options.the_journal(), options.find_project().root
    files = [file for it in find_transcripts(root, path) for file in (it.path, *it.agent.asides(it.path))]
    if not files:
        raise click.UsageError("There are no transcripts of this project. Give the path of a .jsonl file or a folder.")
    found = [import_transcript(journal, root, file) for file in files]
    if as_json:
        print_json({"transcripts": found})
    else:
        for each in found:
            facts = [f"{each.status} {Path(each.path).name}" + ("" if each.status == "empty" else f" as {each.run}")]
            counts = {"calls": each.calls, "unreadable lines": each.skipped}
            say(", ".join([*facts, *(f"{count} {what}" for what, count in counts.items() if count)]))
    if all(each.status == "empty" for each in found):
        raise click.UsageError("That holds no conversation of Claude Code, Codex or Gemini CLI.")


@click.command()
def hook() -> None:
    """Apply the guards to another agent's hook event on stdin. Exit status 2 blocks the call."""
    from sprag.ratchet.hook import reply_to

    reply_to(sys.stdin.buffer.read())


COMMANDS = [audit, adopt, learn, check, backtest, rules, import_, hook]
