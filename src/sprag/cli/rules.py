"""The commands that make and keep rules."""

import sys
from pathlib import Path
from typing import Any

import click

from sprag.cli import options
from sprag.cli.terminal import complain, one_line, print_json, say

_MARKS = {"passed": ("✓", "green"), "warning": ("!", "yellow"), "failed": ("✗", "red")}
_GUARD_KEYS = ("files", "adds", "command", "protects", "run", "on")


@click.command()
@options.run_name
@click.argument("complaint", metavar='["WHAT WENT WRONG"]', default="")
@click.option("--id", default="", help="The name of the rule and its case.")
@click.option("--rule", default="", metavar="TEXT", help="The line for AGENTS.md. With --id, no model is needed.")
@click.option("--adds", metavar="REGEX", help="Guard against added lines that match.")
@click.option("--files", metavar="GLOB", multiple=True, help="The files that --adds or --run looks at.")
@click.option("--command", metavar="REGEX", help="Guard against shell commands that match.")
@click.option("--protects", metavar="GLOB", multiple=True, help="Guard against any change to these files.")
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
    from sprag.cli.foreground import find_run
    from sprag.cli.learn import learn_from
    from sprag.ratchet.learn import Proposal

    guard = {key: value for key in _GUARD_KEYS if (value := given.pop(key))}
    for key in guard.keys() & {"files", "protects"}:
        guard[key] = guard[key][0] if len(guard[key]) == 1 else list(guard[key])
    if case_only and (guard or given["rule"]):
        raise click.UsageError("--case-only takes no rule or guard.")
    journal = options.the_journal()
    run = find_run(journal, run_name)
    if case_only and not given["id"]:
        given["id"] = f"run-{run.id}".replace(".", "-").replace(":", "-").replace("@", "-")[:64]
    proposal = Proposal(incident=complaint, guard=guard, **given)
    drafted = not (case_only or (proposal.id and proposal.rule))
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
@options.as_json
def check(junit: str | None, strict: bool, as_json: bool) -> None:
    """Prove that each incident is still blocked and each example still judged rightly. It calls no model."""
    from sprag.ratchet import check

    found = check.check(options.find_project())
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
        say(f"{counts['passed']} hold, {counts['failed']} don't, {counts['warning']} warnings.", bold=True)
    sys.exit(1 if counts["failed"] or (strict and counts["warning"]) else 0)


@click.command()
@click.option("--rule", metavar="ID", help="Only this rule's guard.")
@options.as_json
def backtest(rule: str | None, as_json: bool) -> None:
    """Show where the guards would have fired in this project's past runs."""
    from sprag.cli.learn import show_backtest
    from sprag.ratchet.backtest import backtest
    from sprag.ratchet.rules import find_rule

    project = options.find_project()
    rules = [find_rule(project, rule)] if rule else project.rules
    found = backtest(options.the_journal(), project, [each.guard for each in rules if each.guard])
    if as_json:
        print_json(found)
    else:
        show_backtest(found)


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
        say('There are no rules yet. After a mistake, run: sprag learn last "what went wrong"')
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
    """Read Claude Code's transcripts into this project's runs. Default: its transcripts of this project."""
    from sprag.ratchet.importer import import_transcript, transcripts

    journal, root = options.the_journal(), options.find_project().root
    found = [import_transcript(journal, root, file) for file in transcripts(path, root)]
    if as_json:
        print_json({"transcripts": found})
    else:
        for each in found:
            facts = [f"{each.status} {Path(each.path).name}" + ("" if each.status == "empty" else f" as {each.run}")]
            counts = {"calls": each.calls, "unreadable lines": each.skipped}
            say(", ".join([*facts, *(f"{count} {what}" for what, count in counts.items() if count)]))
    if all(each.status == "empty" for each in found):
        raise click.UsageError("That holds no conversation of Claude Code's.")


@click.command()
def hook() -> None:
    """Apply the guards to a hook event of Claude Code's on stdin. Exit status 2 blocks the call."""
    from sprag.ratchet.claude_code import refusals

    try:
        said = refusals(sys.stdin.buffer.read())
    except Exception as error:
        complain(f"The guards couldn't be applied, so the call is blocked. {error}")
        sys.exit(2)
    if said:
        say("\n".join(said), err=True)
        sys.exit(2)


COMMANDS = [learn, check, backtest, rules, import_, hook]
