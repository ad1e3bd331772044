"""One real model in three harnesses: the tasks that it gets done, and the failures that are reported as success."""

import asyncio
import shutil
import tempfile
from functools import partial
from pathlib import Path

import click
from tasks.minimal_loop import minimal_agent

from sprag.project import Project
from sprag.ratchet.cases import load_cases
from sprag.ratchet.evaluate import Evaluator
from sprag.ratchet.records import trial_journal
from sprag.ratchet.trials import Arm, CostLimit, TrialRunner, trial_model
from sprag.ratchet.verdicts import interval, p_lower

TASKS = Path(__file__).with_name("tasks")
STEPS = 8
# A small model can ramble for minutes, and no task needs a reply of this length.
LOCAL_SETTINGS = "[request]\noptions = { num_predict = 400 }\n"
# Each harness: its title, the folders that make up its project, and what replaces Sprag's agent.
HARNESSES = {
    "minimal": ("Minimal loop", ["project"], partial(minimal_agent, steps=STEPS)),
    "installed": ("Sprag as installed", ["project"], None),
    "learned": ("Sprag with learned rules", ["project", "learned"], None),
}


def evaluate(harness, model, half, trials, limit):
    """What `sprag eval --case 'HALF-*'` does, in a copy of the harness's project."""
    _, folders, make_agent = HARNESSES[harness]
    local = model.startswith("ollama:")
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve() / "project"
        for folder in folders:
            shutil.copytree(TASKS / folder, root, dirs_exist_ok=True)
        if local:
            (root / "sprag.toml").write_text(LOCAL_SETTINGS)
        project = Project(root, root)
        project.trust()
        cases = [case for id, case in load_cases(project).items() if id.startswith(f"{half}-")]
        arm = Arm(trial_model(project, model), steps=STEPS, make_agent=make_agent)

        def show(line):
            click.echo(f"{harness}: {line}", err=True)

        evaluator = Evaluator(project, TrialRunner(trial_journal(), limit), trials, 1 if local else 4, show)
        return asyncio.run(evaluator.evaluate(cases, arm))


def cell(report, key, baseline):
    """A count with its 95% interval and, beside another harness, the one-sided p-value for the difference."""
    own, other = ((each[key], each["trials"]) for each in (report, baseline))
    text = "{} of {} ({:.0%} to {:.0%})".format(*own, *interval(*own))
    return text if report is baseline else f"{text}, p = {min(p_lower(*own, *other), p_lower(*other, *own)):.2g}"


@click.command(help=__doc__)
@click.option("--model", envvar="SPRAG_MODEL", required=True, metavar="PROTOCOL:NAME")
@click.option("--half", type=click.Choice(["score", "tune"]), default="score", show_default=True)
@click.option("--harness", "chosen", type=click.Choice(list(HARNESSES)), multiple=True, help="Default: all three.")
@click.option("--trials", type=click.IntRange(1), default=3, show_default=True, help="For each task.")
@click.option("--max-cost", type=float, default=20.0, show_default=True, help="Dollars for all trials together.")
def main(model, half, chosen, trials, max_cost):
    limit = CostLimit(max_cost)
    reports = {harness: evaluate(harness, model, half, trials, limit) for harness in chosen or HARNESSES}
    if limit.reached:
        raise click.ClickException("The cost limit cut the trials short. Raise --max-cost.")
    baseline = next(iter(reports.values()))
    print("| Harness | Tasks done | Failures reported as success | Void trials |\n|---|---|---|---|")
    for harness, report in reports.items():
        cells = [cell(report, key, baseline) for key in ("passed", "false_done")]
        print("|", " | ".join([HARNESSES[harness][0], *cells, str(report["void"])]), "|")


if __name__ == "__main__":
    main()
