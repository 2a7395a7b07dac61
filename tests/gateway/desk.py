"""A stand-in chat endpoint with a number of slots, which serves first come, first served, as llama-server does.

A test runs it on a thread and holds calls by name. `Remote` runs it as a process, to be killed or measured.
It needs only the standard library, so that a process starts at once.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.request import urlopen

WAIT_S = 20


@dataclass
class Desk:
    name: str = "desk"
    slots: int = 1000
    service_s: float = 0.0
    trip_s: float = 0.0
    stalls: float = 0.0  # the share of calls that take ten times as long
    tokens: int = 3
    hang_after: int | None = None  # tokens, after which no answer goes on
    version: str | None = None
    health: int = 404
    headers: dict = field(default_factory=dict)
    script: list = field(default_factory=list)  # the status, headers and message of the next replies
    held: set = field(default_factory=set)  # the first words of the prompts that wait for `release`
    port: int = 0
    tls: object = None

    def __post_init__(self):
        self.arrived, self.hung, self.dropped, self.bodies, self.checks = [], [], [], [], 0
        self.busy = self.most_busy = self.connections = 0
        self._changed, self._random = threading.Condition(), random.Random(1)
        self._loop = asyncio.new_event_loop()
        self._slots = asyncio.Semaphore(self.slots)
        serving = asyncio.start_server(self._connection, "127.0.0.1", self.port, backlog=1024, ssl=self.tls)
        self._server = self._loop.run_until_complete(serving)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, WAIT_S), (self.arrived, self.dropped)

    def release(self, *words):
        self.held = self.held - set(words) if words else set()

    def close(self):
        async def stop():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(stop(), self._loop).result(WAIT_S)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _log(self, entries, prompt):
        with self._changed:
            entries.append(prompt)
            self._changed.notify_all()

    async def _connection(self, reader, writer):
        self.connections += 1
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await self._request(reader, writer):
                pass
        writer.close()

    async def _request(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        await asyncio.sleep(self.trip_s)
        if head.startswith("get /counts"):
            return _reply(writer, 200, {}, {"arrived": len(self.arrived), "most_busy": self.most_busy})
        if head.startswith("get"):
            self.checks += 1
            return _reply(writer, self.health, {}, {})
        body = json.loads(await reader.readexactly(int(head.split("content-length:")[1].split()[0])))
        prompt = str(body["messages"][-1]["content"])
        self.bodies.append(body)
        if self.script:
            status, headers, message = self.script.pop(0)
            self._log(self.arrived, prompt)
            return _reply(writer, status, headers, {"error": {"message": message}})
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        self._log(self.arrived, prompt)
        answering = asyncio.create_task(self._answer(body, prompt, writer))
        hanging_up = asyncio.create_task(reader.read(1))
        hanging_up.add_done_callback(lambda task: task.cancelled() or task.exception())
        answering.add_done_callback(lambda _: hanging_up.cancel())
        await asyncio.wait([hanging_up])
        if answering.cancel():
            self._log(self.dropped, prompt)
        return hanging_up.cancelled()

    async def _answer(self, body, prompt, writer):
        whole = {"id": "1", "created": 1, "model": self.version or body["model"]}
        usage = {"prompt_tokens": 5, "completion_tokens": self.tokens, "total_tokens": 5 + self.tokens}

        def send(data):
            writer.write(b"%x\r\n%s\r\n" % (len(data), data))

        def chunk(delta, reason=None):
            choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
            send(b"data: %s\n\n" % json.dumps(whole | {"object": "chat.completion.chunk", "choices": choices}).encode())

        try:
            if streamed := body.get("stream"):
                writer.write(_head(200, self.headers | {"transfer-encoding": "chunked"}, "text/event-stream"))
                chunk({"role": "assistant", "content": ""})
            async with self._slots:
                while prompt.split()[0] in self.held:
                    await asyncio.sleep(0.005)
                await asyncio.sleep(self.service_s * (10 if self._random.random() < self.stalls else 1))
                for count in range(self.tokens):
                    if count == self.hang_after:
                        send(b'data: {"half an ev')
                        self._log(self.hung, prompt)
                        await asyncio.Future()
                    if streamed:
                        chunk({"content": f"{self.name} "})
        finally:
            self.busy -= 1
        if streamed:
            chunk({}, "stop")
            send(b"data: [DONE]\n\n")
            return send(b"")
        message = {"role": "assistant", "content": f"{self.name} " * self.tokens}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        _reply(writer, 200, self.headers, whole | {"object": "chat.completion", "choices": choices, "usage": usage})


def _head(status, headers, kind):
    lines = [f"HTTP/1.1 {status} X", f"content-type: {kind}", *(f"{name}: {text}" for name, text in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def _reply(writer, status, headers, value):
    data = json.dumps(value).encode()
    writer.write(_head(status, headers | {"content-length": len(data)}, "application/json") + data)
    return True


class Remote:
    def __init__(self, **options):
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__, json.dumps(options)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.port = int(self._process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def counts(self):
        with urlopen(f"http://127.0.0.1:{self.port}/counts") as reply:
            return json.load(reply)

    def close(self):
        with self._process:
            self._process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("options", type=json.loads)
    print(Desk(**parser.parse_args().options).port, flush=True)
    sys.stdin.read()  # it ends with its parent
