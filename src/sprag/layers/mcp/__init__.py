"""Gives the model the tools of MCP servers. A server that misbehaves loses its own tools and nothing else."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sprag.checks.hook import protect_scripts
from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup
from sprag.core.tool import Tool
from sprag.errors import UsageError
from sprag.layers.mcp.connection import Connection, McpServer
from sprag.util.text import short_hash

__all__ = ["Mcp", "McpServer"]

_LONGEST_NAME = 64
# Whatever its name, such a value in a server's settings is a token.
_OPAQUE = re.compile(r"(?=.*\d)\w[\w.=+-]{15,}")


@dataclass(frozen=True)
class Mcp(Layer):
    """Servers start with the run and end with it. They run outside the sandbox."""

    servers: Sequence[McpServer] = ()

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
            return await next(run, setup.adding(tools=list(_tools(run, connections))))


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
            description = (offered.description or "").strip()[:4000] or f"The tool {original} of {server}."
            definition = {"name": name, "description": description, "input_schema": _adapted(offered.input_schema)}
            tool = Tool.from_schema(definition, partial(connection.call, run.journal, original))
        except UsageError as error:
            run.notify(f"The tool {original} of the MCP server {server} is left out. {error}")
            continue
        read_only = bool(hints and hints.read_only_hint)
        yield replace(tool, read_only=read_only, irreversible=not read_only and bool(hints and hints.destructive_hint))


def _legal(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _adapted(schema: dict[str, Any]) -> dict[str, Any]:
    """Flatten the top of a schema to a plain object, as providers want. The server still checks the rest."""
    if re.search(r"'\$ref': '(?!#)", repr(schema)):
        raise UsageError("Its schema refers to another document.")
    properties = schema.get("properties") or {}
    for keyword in ("oneOf", "anyOf", "allOf"):
        for option in schema.get(keyword, []):
            if not isinstance(option, dict) or "$ref" in option:
                raise UsageError(f"Its schema has a {keyword} at the top that can't be flattened.")
            properties = {**option.get("properties", {}), **properties}
    kept = {key: value for key, value in schema.items() if key not in ("oneOf", "anyOf", "allOf", "not", "enum")}
    return {"type": "object", **kept, "properties": properties}
