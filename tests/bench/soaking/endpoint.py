"""A stand-in for a model provider and a search service, in a process that can be killed.

    python -m tests.bench.soaking.endpoint PORT [batches]

Answers depend on the prompt alone, less its "#123" marks. So each run can ask something new, which a cache with no
bound would keep, and still have a known result.
"""

import json
import random
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote_plus

from tests.support import providers

MARK = re.compile(r"#\d+")


def answer(path, body):
    serve = next(serve for part, serve in providers.BY_PATH.items() if part in path)
    return serve(path, json.loads(MARK.sub("#", json.dumps(body))))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.reply({"hits": [f"about {MARK.sub('#', unquote_plus(self.path))}"], "data": []})

    def do_POST(self):
        self.reply(answer(self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))))

    def reply(self, reply):
        """In pieces with pauses between, so that a kill also lands in the middle of an answer."""
        streamed = isinstance(reply, providers.Stream)
        time.sleep(random.uniform(0.01, 0.1))
        self.send_response_only(200)
        self.send_header("content-type", reply.content_type if streamed else "application/json")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for part in [b"".join(reply.head), b"".join(reply.tail)] if streamed else [json.dumps(reply).encode()]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
            time.sleep(0.02)
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        """Clients hang up all the time."""


def serve_batches(address):
    from tests.support.batches import BatchServer

    class Batches(BatchServer):
        def server_bind(self):
            self.server_address = address
            super().server_bind()

        def answer(self, path, body):
            return answer(path, body)

    Batches(takes_s=0.2)


if __name__ == "__main__":
    address = ("127.0.0.1", int(sys.argv[1]))
    if sys.argv[2:]:
        serve_batches(address)
    else:
        threading.Thread(target=Server(address, Handler).serve_forever, daemon=True).start()
    sys.stdin.read()  # until the soak ends, however it does
