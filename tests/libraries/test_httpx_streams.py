"""A reply that the code streams through httpx is never buffered, whatever lies between client and transport."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

import stepwise
from tests.support.steps import row
from tests.support.watching import watch


class InAnotherTask(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request):
        return await asyncio.create_task(super().handle_async_request(request))


@pytest.mark.parametrize("transport", [httpx.AsyncHTTPTransport, InAnotherTask])
def test_a_streamed_reply_is_not_buffered(transport):
    first_seen, in_time = threading.Event(), []

    class Slow(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("content-length", "8")
            self.end_headers()
            self.wfile.write(b"head")
            in_time.append(first_seen.wait(10))
            self.wfile.write(b"tail")

    slow = ThreadingHTTPServer(("127.0.0.1", 0), Slow)
    threading.Thread(target=slow.serve_forever, daemon=True).start()

    class Streams(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            raise NotImplementedError

        async def _aget_relevant_documents(self, query, *, run_manager):
            parts = []
            url = f"http://127.0.0.1:{slow.server_port}/"
            async with httpx.AsyncClient(transport=transport()) as client, client.stream("GET", url) as reply:
                async for part in reply.aiter_bytes():
                    first_seen.set()
                    parts.append(Document(part.decode()))
            return parts

    async def step(state):
        return {"a": len(await Streams().ainvoke("q"))}

    seen = watch(stepwise.wrap(row(step).compile()), "ainvoke")
    slow.shutdown()
    slow.server_close()
    assert seen.error is None and in_time == [True]
