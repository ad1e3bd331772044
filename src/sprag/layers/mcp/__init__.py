"""Gives the model the tools of MCP servers. A server that misbehaves loses its own tools and nothing else."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sprag.checks.hook import protect_scripts
from sprag.core.layer import Layer, NextModel, NextRun
from sprag.core.messages import ModelError, Reply, Request, without_reasoning
from sprag.core.run import Run, Setup
from sprag.core.tool import Tool
from sprag.layers.mcp import on_demand
from sprag.layers.mcp.connection import Connection, McpServer
from sprag.layers.mcp.schemas import adapted
from sprag.util.text import clip, short_hash

__all__ = ["Mcp", "McpServer"]

ADVICE = "The MCP server {name} says this about its tools:\n{text}"
_LONGEST_NAME = 64
_LONGEST_TEXT = 4000
# Whatever its name, such a value in a server's settings is a token.
_OPAQUE = re.compile(r"(?=.*\d)\w[\w.=+-]{15,}")


@dataclass(frozen=True)
class Mcp(Layer):
    """Servers start with the run and end with it. They run outside the sandbox.

    Past `most_tools`, `most_characters` of definitions or a fifth of the window, the tools are loaded on demand.
    """

    servers: Sequence[McpServer] = ()
    most_tools: int = 100
    most_characters: int = 40_000

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        # A subagent's tools already include its parent's, on the parent's connections.
        if not self.servers or (run.parent and self in run.parent.setup.layers):
            return await next(run, setup)
        connections = [Connection(server) for server in sorted(self.servers, key=lambda server: server.name)]
        async with AsyncExitStack() as held:
            for connection in connections:
                _protect(run, connection.server)
                held.push_async_callback(connection.close)
            for problem in await asyncio.gather(*(connection.open() for connection in connections)):
                if problem:
                    run.notify(problem)
            advice = [
                ADVICE.format(name=it.server.name, text=clip(run.mask(it.instructions), _LONGEST_TEXT))
                for it in connections
                if it.instructions
            ]
            tools = list(_tools(run, connections))
            room = min(self.most_characters, (await setup.model.window() or self.most_characters) * 4 // 5)
            is_too_much = len(tools) > self.most_tools or sum(len(str(tool.spec)) for tool in tools) > room
            return await next(run, on_demand.offer(setup.adding(*advice), tools, listed=not is_too_much))

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if not self.servers:
            return await next(run, request)
        try:
            return on_demand.unwrapped(run, await next(run, request))
        except ModelError as error:
            listed = [spec for spec in request.tools if on_demand.can_be_found(run, spec.name)]
            if error.kind != "bad_request" or not listed:
                raise
            refusal = error
        # Providers refuse schemas for reasons that can't all be foreseen. The history changes only if this was one.
        tools = (*(spec for spec in request.tools if spec not in listed), *on_demand.specs(listed))
        try:
            reply = await next(run, replace(request, tools=tools, messages=without_reasoning(request.messages)))
        except ModelError:
            raise refusal from None
        run.record(run.history.restarted("mcp", tools=tools))
        run.notify(f"The provider refused some MCP tool's schema, so these tools are now loaded on demand. {refusal}")
        return on_demand.unwrapped(run, reply)


def _protect(run: Run, server: McpServer) -> None:
    given = {**server.env, **server.headers}
    run.secrets.add_named(given)
    run.secrets.add(value for value in given.values() if _OPAQUE.fullmatch(value))
    if run.workspace:
        protect_scripts(run, f"the MCP server {server.name}", map(str, server.scripts()), run.workspace.root)


def _tools(run: Run, connections: Sequence[Connection]) -> Iterator[Tool]:
    """The servers' tools, sorted, so that neither their names nor the prompt depend on a server's order."""
    listed = {(c.server.name, tool.name): (c, tool) for c in connections for tool in c.tools}
    plain = [_legal(f"mcp__{server}__{tool}") for server, tool in listed]
    for (server, original), (connection, offered) in sorted(listed.items()):
        name = _legal(full := f"mcp__{server}__{original}")
        if len(name) > _LONGEST_NAME or (plain.count(name) > 1 and (name != full or "__" in server)):
            name = f"{name[: _LONGEST_NAME - 7]}_{short_hash(repr((server, original)))[:6]}"
        hints = offered.annotations
        try:
            description = (offered.description or "").strip()[:_LONGEST_TEXT] or f"The tool {original} of {server}."
            schema, renamed = adapted(offered.input_schema)
            definition = {"name": name, "description": description, "input_schema": schema}
            tool = Tool.from_schema(definition, partial(connection.call, run.journal, original, renamed))
        except (ValueError, TypeError, AttributeError) as error:  # A schema may be any JSON at all.
            run.notify(f"The tool {original} of the MCP server {server} is left out. {error}")
            continue
        read_only = bool(hints and hints.read_only_hint)
        # By the specification, a tool that may write is destructive unless it says otherwise.
        is_harmless = read_only or (hints is not None and hints.destructive_hint is False)
        yield replace(tool, read_only=read_only, irreversible=not is_harmless)


def _legal(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)
