"""`sprag doctor`: what works here, and the remedy for what doesn't."""

import asyncio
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
from sprag.util.programs import trusted_program
from sprag.util.text import Secrets, clip
from sprag.workspace.boundary import check_workspace
from sprag.workspace.sandbox import choose_tier

_WEAKER = {
    "landlock": "Install bubblewrap: it also hides .env files, and lets tests use a loopback server.",
    "off": "Commands run unconfined. Remove the setting that turns the sandbox off.",
}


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
        remedy = f"Check that the server is running, {model.url_variable} and {model.key_variable}, and the name."
        yield Finding("model", "problem", Secrets(model.keys).mask(str(error), {}), remedy)
    else:
        priced = "" if reply.cost is not None else " Its price is unknown, so only the limit on steps applies."
        yield Finding("model", "ok", f"{model.name} answers.{priced}")


def _sandbox(project: Project, options: Options) -> Iterator[Finding]:
    check_workspace(project.workspace)
    tier = choose_tier(sandbox_for(project.settings, options).tier, project.workspace)
    yield Finding("sandbox", "warning" if tier.name in _WEAKER else "ok", tier.name, _WEAKER.get(tier.name, ""))
    if Path(sys.prefix).resolve().is_relative_to(project.workspace):
        detail = "Sprag is installed inside the workspace, where the agent could change it."
        yield Finding("sandbox", "warning", detail, "Install it elsewhere, with pipx or `uv tool install`.")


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
