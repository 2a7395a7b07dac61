"""The time of one call of a real server's tool, with a session for each call and with one kept open."""

import asyncio
import statistics
import sys
import time
from pathlib import Path

from langchain_mcp_adapters.client import MultiServerMCPClient
from stepwise_mcp import get_tools


async def main():
    server = str(Path(__file__).with_name("notes_server.py"))
    client = MultiServerMCPClient({"notes": {"transport": "stdio", "command": sys.executable, "args": [server, ""]}})
    for label, keep_open in (("a session for each call", []), ("one session kept open", ["notes"])):
        tool = next(tool for tool in await get_tools(client, keep_open=keep_open) if tool.name == "pid")
        times = []
        for _ in range(11):
            began = time.perf_counter()
            await tool.ainvoke({})
            times.append((time.perf_counter() - began) * 1000)
        print(f"{label:24} first {times[0]:7.1f} ms, median of the next 10 {statistics.median(times[1:]):7.1f} ms")


asyncio.run(main())
