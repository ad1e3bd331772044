"""How to reach an MCP server."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sprag.shell.scripts import scripts
from sprag.util.errors import UsageError

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


@dataclass(frozen=True)
class McpServer:
    """A `command` that speaks over stdio, or the `url` of a streamable HTTP server. Timeouts are in seconds."""

    name: str
    command: str | None = None
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    folder: Path | None = None
    timeout: float = 120
    start_timeout: float = 20

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise UsageError(f"The MCP server {self.name} needs either a command or a url.")

    def scripts(self) -> list[Path]:
        """The files that its command would run, whether they exist yet or not."""
        if not self.command:
            return []
        names = scripts(shlex.join([self.command, *self.args]))
        names += [argument for argument in self.args if argument.endswith(_SCRIPT_SUFFIXES)]
        if "-m" in self.args[:-1]:
            package = self.args[list(self.args).index("-m") + 1].partition(".")[0]
            names += [package, f"{package}.py"]
        return [(self.folder or Path.cwd()) / name for name in dict.fromkeys(names)]
