"""`sprag demo`: a hook catches a bug; then a mistake becomes a rule, and a newer model shows that it can go."""

import asyncio
from dataclasses import replace

from sprag import demo
from sprag.cli.foreground import introduce, run_in_foreground
from sprag.cli.learn import learn_from
from sprag.cli.terminal import say
from sprag.cli.trials import show_ablation
from sprag.core.messages import Model
from sprag.core.runner import checked_id
from sprag.journal import open_journal
from sprag.project import Options, Project, load_agent
from sprag.ratchet.ablate import Ablator
from sprag.ratchet.learn import Proposal
from sprag.ratchet.records import trial_journal
from sprag.ratchet.trials import CostLimit, TrialRunner


def _heading(text: str) -> None:
    say(f"\n── {text}", err=True, bold=True, fg="magenta")


def _run(project: Project, task: str, name: str | None, model: Model | None) -> tuple[int, str]:
    agent, id = load_agent(replace(project), Options(name), model=model), checked_id(None)
    introduce(agent, project)
    say(f'$ sprag run "{task}"', err=True, bold=True)
    return run_in_foreground(agent, id, lambda listen: agent.run(task, id=id, on_event=listen)), id


def play(name: str | None) -> int:
    """Play the demo. With a real model, only the first part: nobody can say which mistake it would make."""
    if name:
        return _run(demo.scratch_project(demo.FIZZBUZZ), demo.TASK, name, None)[0]
    say(
        "The models here are scripted: their replies are fixed. The sandbox, hooks, guards and trials are real.",
        err=True,
        bold=True,
    )
    _heading("1. A hook catches a bug")
    codes = [_run(demo.scratch_project(demo.FIZZBUZZ), demo.TASK, None, demo.fixing_model())[0]]

    _heading("2. The agent makes a mistake that no test catches")
    project, journal = demo.scratch_project(demo.ROUTING), open_journal()
    code, id = _run(project, demo.ROUTING_TASK, None, demo.old_model())
    run = journal.summary(id)
    assert run

    _heading("3. The mistake becomes a rule, a guard and a case")
    say(f'$ sprag learn last "{demo.COMPLAINT}"', err=True, bold=True)
    learn_from(
        journal,
        run,
        Proposal("", incident=demo.COMPLAINT),
        drafted=True,
        model=demo.drafting_model(),
        project=project,
        yes=True,
    )

    _heading("4. It slips again, through the shell this time, and the change doesn't stay")
    codes += [code, _run(project, demo.SECOND_TASK, None, demo.slipping_model())[0]]

    _heading("5. Months later, a newer model shows that the rule can go")
    say("$ sprag ablate --model scripted-new", err=True, bold=True)
    project = replace(project)
    ablator = Ablator(project, journal, TrialRunner(trial_journal(), CostLimit(1)), connect=lambda *_: demo.old_model())
    found = asyncio.run(ablator.ablate(project.rules[0], demo.new_model()))
    show_ablation(found)
    say(f"\nThe scratch project is in {project.root}.", err=True, dim=True)
    return max(*codes, found.verdict != "obsolete")
