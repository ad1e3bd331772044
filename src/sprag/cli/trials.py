"""The commands that rerun cases on a live model."""

import sys
from typing import TYPE_CHECKING, Any

import click

from sprag.cli import options
from sprag.cli.terminal import print_json, say
from sprag.util.text import counted

if TYPE_CHECKING:
    from sprag.core.messages import Model
    from sprag.project import Project
    from sprag.ratchet.ablate import Ablation
    from sprag.ratchet.trials import CostLimit

_COLOURS = {"obsolete": "green", "inconclusive": "yellow"}
_count = click.IntRange(1, 10_000)
_max_cost = click.option(
    "--max-cost",
    type=click.FloatRange(0, min_open=True),
    help="Dollars for all trials together. Default: the project's limit.",
)
_agent = click.option(
    "--agent", type=click.Choice(["claude-code", "codex"]), help="Run the trials in that program, on its account."
)
_jobs = click.option("--jobs", type=click.IntRange(1, 64), help="Trials at once. Default: 4, or 1 under Ollama.")


def _progress(text: str) -> None:
    say(text, err=True, dim=True)


def _model(project: "Project", name: str | None, agent: str | None) -> "Model":
    from sprag.ratchet.agent_trials import Program
    from sprag.ratchet.trials import trial_model

    if agent is None:
        return trial_model(project, name)
    program = Program.find(agent, name)
    say(program.payer, err=True, bold=True)
    return program


def _limit(project: "Project", given: float | None, used: list["Model"], agent: str | None) -> "CostLimit":
    from sprag.ratchet.trials import CostLimit

    if agent == "codex" and given:
        raise click.UsageError("Codex reports no cost, so --max-cost can't hold. Bound it with --trials instead.")
    return CostLimit.of(project, given, used)


def _announce(estimates: list[float | None], trials: str, limit: "CostLimit", agent: str | None) -> None:
    if agent == "claude-code":
        say(f"{trials}. They stop at ${limit.dollars:g}, by Claude Code's own count.", err=True)
    elif None in estimates:
        say(f"{trials}. The estimated cost is unknown, as is the price, so no cost limit applies.", err=True)
    else:
        total = sum(filter(None, estimates))
        say(f"{trials}. Estimated cost: up to about ${total:.2f}. They stop at ${limit.dollars:g}.", err=True)


def _finish(limit: "CostLimit") -> None:
    from sprag.cli.progress import dollars

    say(f"Spent: {dollars(limit.cost)}.{' The cost limit was reached.' if limit.reached else ''}", err=True)
    sys.exit(3 if limit.reached else 0)


@click.command()
@click.option("--rule", "ids", multiple=True, metavar="ID", help="Only this rule.")
@options.model
@click.option("--trials", type=_count, default=29, show_default=True, help="Valid trials in each arm.")
@click.option("--steps", type=_count, default=8, show_default=True, help="Steps in a forked trial.")
@click.option("--from-start", is_flag=True, help="Run whole cases, not forks.")
@click.option("--full", is_flag=True, help="Run every trial, even if the verdict is certain or committed.")
@click.option("--resume", is_flag=True, help="Count the trials of the last call with the same set-up.")
@_agent
@_max_cost
@_jobs
@options.as_json
def ablate(
    ids: tuple[str, ...],
    model: str | None,
    agent: str | None,
    max_cost: float | None,
    jobs: int | None,
    as_json: bool,
    **how: Any,
) -> None:
    """Measure whether a model still needs each rule: needed, line-suffices, obsolete or inconclusive."""
    import asyncio

    from sprag.errors import UsageError
    from sprag.ratchet.ablate import Ablator
    from sprag.ratchet.records import trial_journal
    from sprag.ratchet.rules import find_rule
    from sprag.ratchet.trials import TrialRunner

    project = options.find_project()
    if not (rules := [find_rule(project, id) for id in ids] or project.rules):
        raise UsageError("There are no rules to ablate. `sprag adopt` and `sprag learn` make them.")
    live = _model(project, model, agent)
    limit = _limit(project, max_cost, [live], agent)
    jobs = jobs or (1 if live.name.startswith("ollama:") else 4)
    ablator = Ablator(
        project, options.the_journal(), TrialRunner(trial_journal(), limit), jobs=jobs, show=_progress, **how
    )
    length = "each a whole run" if ablator.from_start or agent else f"of at most {ablator.steps} steps"
    estimates = [ablator.estimate(rule, live) for rule in rules]
    _announce(estimates, f"Up to {2 * ablator.trials * len(rules)} trials {length} on {live.name}", limit, agent)
    found = []
    for rule in rules:
        found.append(asyncio.run(ablator.ablate(rule, live)))
        if not as_json:
            show_ablation(found[-1])
    if any(each.verdict != "inconclusive" and each.with_line.trials for each in found):
        say("The verdicts are in .sprag/verdicts. Commit them, and nobody pays for them again.", err=True)
    if as_json:
        print_json({"model": live.name, "cost": limit.cost, "rules": [each.as_json() for each in found]})
    _finish(limit)


def show_ablation(found: "Ablation", *, err: bool = False) -> None:
    say(f"{found.rule} on {found.model}: {found.verdict}", bold=True, fg=_COLOURS.get(found.verdict), err=err)
    for label, tally in (("with the line:   ", found.with_line), ("without the line:", found.without_line)):
        if tally.trials or tally.void:
            say(f"  {label} {tally} trials made the mistake (95% bound {tally.bound:.1%}), {tally.void} void", err=err)
    say(f"  {found.reason}\n  {found.as_json()['scope']}", err=err)
    if found.proposal:
        say(f"  It can go: {found.proposal}", fg="green", err=err)


@click.command("eval")
@click.option("--case", "ids", multiple=True, metavar="GLOB", help="Only the cases whose ids match.")
@click.option("--model", "names", multiple=True, metavar="PROTOCOL:NAME", help="Give a second to compare the two.")
@click.option("--without", multiple=True, metavar="NAME", help="Compare with this layer, hook or rule left out.")
@click.option("--trials", type=_count, default=5, show_default=True, help="For each case.")
@click.option("--max-steps", type=_count, help="For each trial. Default: the project's limit.")
@_agent
@_max_cost
@_jobs
@options.as_json
def eval_(
    ids: tuple[str, ...],
    names: tuple[str, ...],
    without: tuple[str, ...],
    trials: int,
    max_steps: int | None,
    agent: str | None,
    max_cost: float | None,
    jobs: int | None,
    as_json: bool,
) -> None:
    """Rerun the cases, each trial in a scratch copy, and report pass rates."""
    import asyncio
    from fnmatch import fnmatch

    from sprag.errors import UsageError
    from sprag.project import Options, load_agent
    from sprag.ratchet.ablate import WHOLE_RUN_STEPS
    from sprag.ratchet.cases import load_cases
    from sprag.ratchet.evaluate import Evaluator, compared
    from sprag.ratchet.records import trial_journal
    from sprag.ratchet.rules import find_rule
    from sprag.ratchet.trials import Arm, TrialRunner, estimate

    project = options.find_project()
    cases = [
        case for id, case in load_cases(project).items() if not ids or any(fnmatch(id, glob.lower()) for glob in ids)
    ]
    if not cases:
        raise UsageError("No case matches." if ids else "There are no cases. `sprag learn` cuts one from a run.")
    if len(names) + bool(without) > 2 or "sandbox" in without:
        raise UsageError("Compare two set-ups: a second --model, or --without. Trials always run in the sandbox.")
    arms = [Arm(_model(project, name, agent), steps=max_steps) for name in names or [None]]
    if without and agent:
        without = tuple(find_rule(project, id).id for id in without)
    elif without:
        load_agent(project, Options(without=without), model=arms[0].model)
    if without:
        arms.append(Arm(arms[0].model, without, steps=max_steps))
    limit, count = _limit(project, max_cost, [arm.model for arm in arms], agent), trials * len(cases)
    steps = min(max_steps or WHOLE_RUN_STEPS, WHOLE_RUN_STEPS)
    _announce([estimate(arm.model, count, steps) for arm in arms], f"{count * len(arms)} trials", limit, agent)
    jobs = jobs or (1 if any(arm.model.name.startswith("ollama:") for arm in arms) else 4)
    evaluator = Evaluator(project, TrialRunner(trial_journal(), limit), trials, jobs, _progress)
    reports = [asyncio.run(evaluator.evaluate(cases, arm)) for arm in arms]
    difference = compared(reports[1], reports[0]) if len(reports) == 2 else None
    if as_json:
        print_json({"setups": reports, "comparison": difference, "cost": limit.cost})
    else:
        for report in reports:
            _show_evaluation(report)
        if difference:
            judged = "a real difference" if difference["p"] < 0.025 else "this could be chance"
            say("The first passed {before}, the second {now}: {} (one-sided p = {p:.2g}).".format(judged, **difference))
    if not limit.reached and not all(report["trials"] for report in reports):
        raise click.ClickException("No trial could be run to its end and checked.")
    _finish(limit)


def _show_evaluation(report: dict[str, Any]) -> None:
    from sprag.cli.progress import dollars

    def rates(row: dict[str, Any]) -> str:
        low, high = row["interval"]
        passed = f"{row['passed']} of {row['trials']} passed (95% interval {low:.0%} to {high:.0%})"
        extras = [f"{row[key]} {what}" for key, what in (("false_done", "falsely done"), ("void", "void")) if row[key]]
        return ", ".join([passed, *extras, dollars(row["cost"])])

    say(f"{report['setup']}: {rates(report)}", bold=True)
    for row in report["cases"]:
        say(f"  {row['case']}: {row.get('skipped') or rates(row)}")
    for row in report["hooks"]:
        idle = ", a candidate for removal" if row["candidate_for_removal"] else ""
        say(f"  {row['kind']} {row['name']}: {counted(row['firings'], 'firing')}{idle}")
    for row in report["worse"]:
        say(f"  ! {row['case']} got worse: {row['now']}, from {row['before']} (p = {row['p']:.2g})", fg="yellow")


COMMANDS = [eval_, ablate]
