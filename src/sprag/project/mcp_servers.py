"""Reading `.mcp.json`."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sprag.layers.mcp import McpServer
from sprag.util.documents import AnyCase, errors_in
from sprag.util.paths import read_document
from sprag.util.programs import search_path

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_EDITORS_VARIABLE = re.compile(r"\$\{\w+:(?!-)[^}]*\}")
_SUPPORTED = ("stdio", "http", "streamable-http")


class _Entry(BaseModel):
    """One server. Other programs share this file, so keys that Sprag doesn't know are ignored."""

    model_config = ConfigDict(defer_build=True, coerce_numbers_to_str=True)

    type: Annotated[str, AnyCase] = "stdio"
    command: str = ""
    args: list[str] = Field(default=[])
    env: dict[str, str] = Field(default={})
    url: str = ""
    headers: dict[str, str] = Field(default={})
    timeout: float = Field(default=120_000, gt=0)
    disabled: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "stdio" and not self.command:
            raise ValueError('a server with a url needs "type": "http"' if self.url else "it has no command")
        if self.type != "stdio" and not self.url:
            raise ValueError("it has no url")
        return self


class _File(BaseModel):
    model_config = ConfigDict(defer_build=True)

    servers: dict[str, _Entry] = Field(alias="mcpServers")


@dataclass
class McpFile:
    """The servers of `.mcp.json`. The user accepts `for_trust`: each entry, and a hash of the scripts that it runs."""

    servers: list[McpServer] = field(default_factory=list)
    for_trust: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path, project: Path) -> Self:
        with errors_in(path):
            document = read_document(path)
            # A plugin's file has the servers at its top.
            is_bare = isinstance(document, dict) and all(
                isinstance(it, dict) and {"command", "url"} & set(it) for it in document.values()
            )
            entries = _File.model_validate({"mcpServers": document} if is_bare else document).servers
        file = cls()
        for name, entry in entries.items():
            if entry.type not in _SUPPORTED:
                file.warnings.append(
                    f"The MCP server {name} is left out: {entry.type} is not supported, only stdio and http."
                )
            elif not entry.disabled and (asked := _EDITORS_VARIABLE.search(entry.model_dump_json())):
                file.warnings.append(
                    f"The MCP server {name} is left out: {asked[0]} is an editor's variable, which is not supported. "
                    "Use an environment variable, as in ${TOKEN}."
                )
            elif not entry.disabled:
                file.servers.append(server := file._server(name, entry, path.parent, project))
                own = [script for script in server.scripts() if script.resolve().is_relative_to(project)]
                hashes = {os.path.relpath(script, project): _digest(script) for script in own}
                file.for_trust[f"MCP server {name}"] = entry.model_dump(exclude_defaults=True) | (
                    {"scripts": hashes} if own else {}
                )
        return file

    def _server(self, name: str, entry: _Entry, folder: Path, project: Path) -> McpServer:
        def value_of(variable: re.Match[str]) -> str:
            value, default = os.environ.get(variable[1]), variable[2]
            if not value and default is not None:
                return default
            if value is None:
                self.warnings.append(f"The MCP server {name} uses {variable[0]}, which is not set.")
            return variable[0] if value is None else value

        def expand(text: str) -> str:
            return _VARIABLE.sub(value_of, text)

        if entry.type != "stdio":
            headers = {key: expand(value) for key, value in entry.headers.items()}
            return McpServer(name, url=expand(entry.url), headers=headers, timeout=entry.timeout / 1000)
        env = {"PATH": os.pathsep.join(map(str, search_path(project)))}
        env |= {key: os.environ[key] for key in ("VIRTUAL_ENV", "LANG") if key in os.environ}
        env |= {key: expand(value) for key, value in entry.env.items()}
        args = [expand(argument) for argument in entry.args]
        return McpServer(name, expand(entry.command), args, env, folder=folder, timeout=entry.timeout / 1000)


def _digest(path: Path) -> str:
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files if file.is_file())).hexdigest()
