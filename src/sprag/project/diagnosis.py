"""`sprag doctor`: what works here, and the remedy for what doesn't."""

import asyncio
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sprag.core.messages import ModelError, Note, Request
from sprag.errors import SpragError
from sprag.journal import open_journal
from sprag.layers.mcp.connection import Connection
from sprag.project.files import Project
from sprag.project.loading import Options, connect, sandbox_for
from sprag.project.offline_hooks import try_hook
from sprag.util.paths import claude_folder, read_document, read_text
from sprag.util.programs import trusted_program
from sprag.util.text import Secrets, clip, some
from sprag.workspace import open_workspace
from sprag.workspace.boundary import check_workspace
from sprag.workspace.sandbox import choose_tier, obstacle_to_bubblewrap, trial
from sprag.workspace.setup_files import SetupFiles, plugins

_UNCONFINED = "Commands run unconfined. Remove the setting that turns the sandbox off."
_NO_HOSTS = "It can't allow the network by host, so you are asked for each command that needs it."
_USED_FIELDS = {"name", "description", "when_to_use", "disable-model-invocation", "tools", "disallowedtools"}
_MERELY_DESCRIPTIVE = {"argument-hint", "license", "metadata", "compatibility", "color", "version", "user-invocable"}


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    remedy: str = ""


def diagnose(project: Project, options: Options) -> Iterator[Finding]:
    checks: dict[str, Callable[[Project, Options], Iterator[Finding]]] = {
        "settings": _settings,
        "model": _model,
        "sandbox": _sandbox,
        "your set-up": _setup,
        "hooks": _hooks,
        "Claude Code hooks": _claude,
        "MCP": _mcp,
        "checkpoints": _checkpoints,
        "journal": _journal,
    }
    for subject, check in checks.items():
        try:
            yield from check(project, options)
        except SpragError as error:
            yield Finding(subject, "problem", str(error))
            if subject == "settings":
                return


def _settings(project: Project, options: Options) -> Iterator[Finding]:
    path = project.file("sprag.toml")
    for warning in project.warnings:
        yield Finding("settings", "warning", warning, "Review the project's settings, then run `sprag trust`.")
    if not project.warnings:
        yield Finding("settings", "ok", str(path or "No sprag.toml, so the defaults apply."))


def _model(project: Project, options: Options) -> Iterator[Finding]:
    """Send one tiny request, which tests the address, the key and the name together."""
    model = connect(options, project.settings)
    model.silence = min(model.silence, 60)
    try:
        reply = asyncio.run(model.reply(Request(model, "", [], [Note("Reply with the word OK.")]), lambda _: None))
    except ModelError as error:
        remedy = f"Check that the server is running, {model.url_variable} and {model.key_variables[0]}, and the name."
        yield Finding("model", "problem", Secrets(model.keys).mask(str(error), {}), remedy)
    else:
        priced = "" if reply.cost is not None else " Its price is unknown, so only the limit on steps applies."
        yield Finding("model", "ok", f"{model.name} answers.{priced}")


def _sandbox(project: Project, options: Options) -> Iterator[Finding]:
    check_workspace(project.workspace)
    tier = choose_tier(sandbox_for(project, options).tier, project.workspace)
    if tier.name == "off":
        yield Finding("sandbox", "warning", tier.name, _UNCONFINED)
    elif tier.name == "landlock":
        bwrap = trusted_program("bwrap", project.workspace)
        why = (
            f" bubblewrap fails: {failure}" if bwrap and isinstance(failure := trial("bubblewrap", bwrap), str) else ""
        )
        yield Finding(
            "sandbox", "warning", f"landlock, which has no loopback. {_NO_HOSTS}{why}", obstacle_to_bubblewrap(bwrap)
        )
    elif not tier.has_namespaces:
        remedy = obstacle_to_bubblewrap(trusted_program("bwrap", project.workspace)) if sys.platform == "linux" else ""
        yield Finding("sandbox", "warning", f"{tier.name}. {_NO_HOSTS}", remedy)
    else:
        yield Finding("sandbox", "ok", tier.name)
    if Path(sys.prefix).resolve().is_relative_to(project.workspace):
        detail = "Sprag is installed inside the workspace, where the agent could change it."
        yield Finding("sandbox", "warning", detail, "Install it elsewhere, with pipx or `uv tool install`.")


def _setup(project: Project, options: Options) -> Iterator[Finding]:
    """What comes along from the user's machine and their other agents, and what doesn't."""
    skipped: list[str] = []
    sandbox = sandbox_for(project, options)
    with open_workspace(project.workspace, project.root, sandbox, f"probe-{secrets.token_hex(4)}") as workspace:
        found = SetupFiles(workspace, skipped.append)
        files = [*found.personal(), *found.down_to_the_workspace(), *found.rules()]
        files += [imported for path in files for imported in found.imports(path, read_text(path))]
        skills, agents = found.skills(), found.agents()
        withheld = [str(path) for path in workspace.shell.home.withheld]
    kinds = {
        "instructions": [os.path.relpath(it) for it in dict.fromkeys(files)],
        "skills": skills,
        "subagents": agents,
    }
    yield from (Finding(kind, "ok", some(list(names))) for kind, names in kinds.items() if names)
    if withheld:
        yield Finding("credentials", "ok", f"Commands get these without their secrets: {some(withheld)}.")
    for it in (*skills.values(), *agents.values()):
        if unused := sorted(it.document.fields.keys() - _USED_FIELDS - _MERELY_DESCRIPTIVE):
            skipped.append(f"In {it.path}, these have no effect: {', '.join(unused)}.")
    if names := project.claude.withheld:
        skipped.append(f"Of the `env` in Claude Code's settings, commands don't get: {some(names)}.")
    personal = claude_folder() / "settings.json"
    if personal.is_file() and read_document(personal).get("hooks"):
        skipped.append(f"The hooks in {personal} don't run. Only the project's do.")
    for prefix, folder in plugins(project.root):
        if parts := [name for name in ("hooks", ".mcp.json") if (folder / name).exists()]:
            skipped.append(f"Of the plugin {prefix[:-1]}, these are not loaded: {', '.join(parts)}.")
    yield from (Finding("skipped", "warning", text) for text in dict.fromkeys(skipped))


def _hooks(project: Project, options: Options) -> Iterator[Finding]:
    if not (project.settings.hooks or project.claude.hooks):
        yield Finding("hooks", "warning", "None, so nothing checks the agent's work.", "Add some with `sprag init`.")
    for hook in project.settings.hooks:
        outcome, output = try_hook(project, hook)
        subject, said = f"hook {hook.name}", clip("\n".join([output.text.strip(), *output.notes]), 600).strip()
        if outcome == "passed":
            yield Finding(subject, "ok", f"Passes today ({hook.on}).")
        elif outcome == "broke":
            remedy = "Correct its `run` or `timeout` in sprag.toml. Programs must be on your PATH or in the project."
            yield Finding(subject, "problem", f"It broke: {said}", remedy)
        else:
            remedy = "The agent will have to fix this too. Fix it first, or list the exit code in `ok`."
            yield Finding(subject, "warning", f"Fails today with exit code {output.exit_code}: {said}", remedy)


def _claude(project: Project, options: Options) -> Iterator[Finding]:
    if hooks := project.claude.hooks:
        yield Finding("Claude Code hooks", "ok", ", ".join(hook.event for hook in hooks))
    for problem in project.claude.unsupported:
        yield Finding("Claude Code hooks", "warning", problem, "If it matters here, write it as a hook in sprag.toml.")


def _mcp(project: Project, options: Options) -> Iterator[Finding]:
    async def try_server(connection: Connection) -> Finding:
        subject = f"MCP server {connection.server.name}"
        try:
            if problem := await connection.open():
                return Finding(subject, "problem", Secrets().mask(problem), "Correct its entry in .mcp.json.")
            return Finding(subject, "ok", f"It offers {len(connection.tools)} tools.")
        finally:
            await connection.close()

    if project.trusted:
        yield from (asyncio.run(try_server(Connection(server))) for server in project.mcp.servers)


def _checkpoints(project: Project, options: Options) -> Iterator[Finding]:
    if trusted_program("git", project.workspace) is None:
        yield Finding("checkpoints", "problem", "git is not installed, and undo needs it.", "Install git.")


def _journal(project: Project, options: Options) -> Iterator[Finding]:
    yield Finding("journal", "ok", open_journal().location)
