"""The commands that prepare a project and check it."""

import json
import sys
import textwrap
from dataclasses import replace
from itertools import chain

import click

from sprag.cli import options
from sprag.cli.terminal import can_prompt, confirm, print_json, say

_MARKS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "problem": ("✗", "red")}


@click.command()
@options.workspace
@click.option("--claude-code", is_flag=True, help="Also make the guards apply in Claude Code.")
@click.option("--codex", is_flag=True, help="Also in Codex.")
@click.option("--gemini", is_flag=True, help="Also in Gemini CLI.")
@click.option("--git", is_flag=True, help="Also to every commit in this clone.")
@click.option("--yes", is_flag=True, help="Add the hooks that now work to an existing sprag.toml, without asking.")
@options.as_json
def init(workspace: str | None, git: bool, yes: bool, as_json: bool, **chosen: bool) -> None:
    """Write AGENTS.md and sprag.toml, with the checks that work today. It overwrites nothing."""
    from sprag.project.scaffold import initialise
    from sprag.ratchet import agents
    from sprag.ratchet.registration import register, register_with_git

    project = options.find_project(workspace)

    def agrees(question: str) -> bool:
        return yes or (can_prompt() and not as_json and click.confirm(question, err=True))

    others = [register(agents.named(name), project.root) for name in agents.NAMES if chosen[name.replace("-", "_")]]
    others += [register_with_git(project.root)] if git else []
    # Registering is for the whole project, from whichever folder.
    reports = chain(
        *others, initialise(replace(project, workspace=project.root) if others and not workspace else project, agrees)
    )
    if as_json:
        print_json({"reports": list(reports)})
    for report in reports:
        say(report)


@click.command()
@options.workspace
@options.model
@options.as_json
def doctor(workspace: str | None, model: str | None, as_json: bool) -> None:
    """Check the settings, model, sandbox and hooks. It runs each hook, and sends the model one tiny request."""
    from sprag.project import Options
    from sprag.project.diagnosis import diagnose

    findings = []
    for finding in diagnose(options.find_project(workspace), Options(model)):
        findings.append(finding)
        if not as_json:
            mark, colour = _MARKS[finding.status]
            say(f"{mark} {finding.subject}: ", fg=colour, nl=False)
            say(textwrap.indent("\n".join(filter(None, [finding.detail, finding.remedy])), "    ").lstrip())
    if as_json:
        print_json({"findings": findings})
    problems = [finding.subject for finding in findings if finding.status == "problem"]
    sys.exit(2 if "settings" in problems else 1 if problems else 0)


@click.command()
@options.workspace
@click.option("--yes", is_flag=True, help="Don't ask.")
@click.option("--forget", "forgets", is_flag=True, help="Take back all that you have allowed always in this project.")
def trust(workspace: str | None, yes: bool, forgets: bool) -> None:
    """Accept the project's settings that reach beyond the sandbox. If they change, they wait again."""
    from sprag.checks import permits

    project = options.find_project(workspace)
    if forgets:
        permits.forget(project.root)
        say("Nothing is allowed always any more.")
        return
    for permit in permits.remembered(project.root):
        say(f"Always allowed: {permit.replace(':', ' ', 1)}")
    if not project.unsafe:
        say("Nothing in this project needs your trust.")
        return
    say(f"{project.root} asks for:", bold=True)
    for name, value in project.unsafe.items():
        say(f"  {name}: {json.dumps(value, default=str)}")
    if not project.trusted:
        confirm("Accept these settings?", yes=yes)
        project.trust()
    say("Trusted.")


COMMANDS = [init, doctor, trust]
