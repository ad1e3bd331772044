"""An MCP server's settings, and the connection to it, with a deadline on everything."""

import asyncio
import base64
import json
import logging
import os
import shlex
import shutil
import threading
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sprag.core.messages import Part, Text, ToolResult
from sprag.core.protocols import Journal
from sprag.errors import ToolError, UsageError
from sprag.media import is_media, stored
from sprag.shell.files import scripts
from sprag.workspace.boundary import Launch

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult
    from mcp.types import Tool as Offered

UNKNOWN = "The MCP server {name} {what}. The call was not sent again, and may or may not have taken effect."
_MOST_PAGES = 100
_LARGEST_EVENT = 64_000_000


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


class Connection:
    """A connection to one server. It has a task of its own, so that the server can't cancel the run."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.tools: list[Offered] = []
        self.instructions = ""
        self._client: Client | None = None
        self._ready = asyncio.Event()
        self._closing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._problem = ""
        self._last_words = b""
        self._draining: threading.Thread | None = None

    async def open(self) -> str | None:
        """What went wrong, if anything did."""
        try:
            import mcp  # noqa: F401
        except ImportError:
            raise UsageError("MCP servers need Sprag's `mcp` extra, which is not installed.") from None
        # Otherwise the SDK prints a traceback for each line of a server's that it can't parse.
        logging.getLogger("mcp").addHandler(logging.NullHandler())
        self._task = asyncio.create_task(self._hold())
        try:
            await asyncio.wait_for(self._ready.wait(), self.server.start_timeout)
        except TimeoutError:
            self._problem = f"no answer within {self.server.start_timeout:g} s"
        if self._client:
            return None
        await self.close()
        if self._draining:
            await asyncio.to_thread(self._draining.join, 5)
        said = self._last_words.decode(errors="replace").strip()
        message = f"The MCP server {self.server.name} didn't start ({self._problem}), so its tools are left out."
        return f"{message} {said}".strip()

    async def close(self) -> None:
        if self._task and not self._closing.is_set():
            self._closing.set()
            if self._client is None:
                self._task.cancel()
            await asyncio.wait([self._task], timeout=10)
            self._task.cancel()

    async def _hold(self) -> None:
        from mcp import Client

        try:
            async with AsyncExitStack() as held:
                transport = await self._transport(held)
                client = await held.enter_async_context(Client(transport, validate_tool_results=False))
                self.tools = await _list_tools(client)
                self.instructions = (client.instructions or "").strip()
                self._client = client
                self._ready.set()
                await self._closing.wait()
        except Exception as error:
            self._problem = _cause(error)
        finally:
            self._client = None
            self._ready.set()

    async def _transport(self, held: AsyncExitStack) -> Any:
        import httpx2
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server = self.server
        if server.url:
            http = await held.enter_async_context(httpx2.AsyncClient(headers=server.headers, timeout=None))
            options: dict[str, Any] = {"max_sse_event_size": _LARGEST_EVENT, "keep_open_on_network_error": True}
            return streamable_http_client(server.url, http_client=http, **options)
        named = str(server.command)
        program = shutil.which(
            os.path.join(server.folder or "", named) if "/" in named else named, path=server.env.get("PATH")
        )
        if program is None:
            raise FileNotFoundError(f"{named} was not found")
        reading, writing = os.pipe()
        self._draining = threading.Thread(target=self._drain, args=[reading], daemon=True)
        self._draining.start()
        command, *args = Launch([os.path.abspath(program), *server.args]).supervised()
        parameters = StdioServerParameters(command=command, args=args, env=dict(server.env), cwd=server.folder)
        return stdio_client(parameters, errlog=held.enter_context(open(writing, "w")))

    def _drain(self, descriptor: int) -> None:
        while chunk := os.read(descriptor, 1 << 16):
            self._last_words = (self._last_words + chunk)[-500:]
        os.close(descriptor)

    async def call(self, journal: Journal, tool: str, renamed: Mapping[str, str], /, **given: Any) -> ToolResult:
        arguments = {renamed.get(key, key): value for key, value in given.items()}
        name = self.server.name
        if self._client is None:
            raise ToolError(f"The MCP server {name} is no longer running, so the call was not sent.")
        try:
            async with asyncio.timeout(self.server.timeout):
                result = await self._client.call_tool(tool, arguments)
        except TimeoutError:
            raise ToolError(
                UNKNOWN.format(name=name, what=f"gave no answer within {self.server.timeout:g} s")
            ) from None
        except Exception as error:
            raise ToolError(UNKNOWN.format(name=name, what=f"failed ({_cause(error)})")) from None
        content = await asyncio.to_thread(_content, journal, result)
        return ToolResult(content or f"{tool} finished and returned nothing.", is_error=result.is_error)


async def _list_tools(client: "Client") -> list["Offered"]:
    tools: list[Offered] = []
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            break
    return tools


def _content(journal: Journal, result: "CallToolResult") -> str | tuple[Part, ...]:
    texts, media = [], []
    for block in result.content:
        source = getattr(block, "resource", block)
        name, encoded = str(getattr(source, "uri", block.type)), getattr(source, "data", getattr(source, "blob", ""))
        if (text := getattr(source, "text", None)) is not None:
            texts.append(text)
            continue
        try:
            if block.type != "image" and not is_media(base64.b64decode(encoded[:64])):
                raise ValueError("not text, an image or a PDF")
            media.append(stored(journal, name, base64.b64decode(encoded)))
        except ValueError as error:
            texts.append(f"[{name}: not shown: {error}]")
    if not (any(texts) or media) and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    text = "\n".join(texts).strip()
    return (Text(f"{text}\n" if text else ""), *media) if media else text


def _cause(error: BaseException) -> str:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error) or type(error).__name__
