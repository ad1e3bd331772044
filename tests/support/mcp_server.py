"""An MCP server on the official SDK. With a port as its argument it serves HTTP, else stdio."""

import os
import subprocess
import sys
import time

from mcp.server import MCPServer
from mcp.types import ImageContent, ToolAnnotations

server = MCPServer("test")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add."""
    return a + b


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def drop_table() -> str:
    """Drop."""
    return "dropped"


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
def picture(data: str) -> ImageContent:
    """Send a picture back."""
    return ImageContent(data=data, mime_type="image/png")


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
def environment() -> str:
    """Show the environment."""
    return str(dict(os.environ))


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
def misbehave(how: str) -> str:
    """Misbehave."""
    with open("calls.log", "a") as log:
        log.write(how + "\n")
    if how == "exit":
        os._exit(1)
    if how == "flood":
        sys.stderr.write("noise\n" * 2_000_000)
    if how.startswith("600"):
        subprocess.Popen(["setsid", "sleep", how])
        time.sleep(600)
    return "y" * 200_000


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
