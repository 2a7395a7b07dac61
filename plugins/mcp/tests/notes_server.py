"""A real MCP server, on stdio or on the port given. Its reads and writes go to the stand-in, which logs them."""

import json
import os
import sys
from urllib.parse import urlencode
from urllib.request import urlopen

import anyio
from mcp.server.fastmcp import Context, FastMCP
from mcp.types import ToolAnnotations

URL = sys.argv[1]
app = FastMCP("notes", log_level="ERROR")
READS = ToolAnnotations(readOnlyHint=True)


@app.tool(annotations=READS)
async def search(query: str) -> str:
    """Search the notes."""
    with await anyio.to_thread.run_sync(urlopen, f"{URL}/search?{urlencode({'q': query})}") as reply:
        return ", ".join(json.load(reply))


@app.tool()
def note(text: str) -> str:
    """Store a note."""
    urlopen(f"{URL}/notes", data=text.encode()).close()
    return "stored"


@app.tool()
async def pid(context: Context, then: str = "") -> int:
    """Which process answers."""
    await context.report_progress(1, 2)
    if then == "die":
        os._exit(1)
    if then == "fail":
        raise ValueError("as asked")
    if then == "hang":
        await anyio.sleep_forever()
    return os.getpid()


@app.tool(annotations=READS)
def whoami(context: Context) -> str:
    """The credentials that the call came with."""
    return context.request_context.request.headers.get("authorization", "nobody")


if sys.argv[2:]:
    app.settings.port = int(sys.argv[2])
app.run("streamable-http" if sys.argv[2:] else "stdio")
