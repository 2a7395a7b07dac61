"""A model and a search service that answer with random words, after delays that vary as real ones do."""

import json
import random
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

WORDS = "backup index replica timeout export quota region token schema cache worker upgrade limit queue sync".split()  # noqa: SIM905
SEARCH_S = {"/manual": 0.12, "/tickets": 0.25, "/forum": 0.45}
ANSWER_TOKENS = {"Classify": 1, "Rewrite": 10, "Summarise": 45, "Draft": 70, "Check": 30, "It": 110}
NETWORK_S, FIRST_TOKEN_S, TOKEN_S, PROMPT_TOKEN_S = 0.04, 0.18, 0.006, 0.0001


def words(chance, count):
    return " ".join(chance.choices(WORDS, k=count))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        chance = random.Random(self.path)
        time.sleep(SEARCH_S[urlsplit(self.path).path] * chance.lognormvariate(0, 0.3))
        self.begin("application/json")
        self.wfile.write(json.dumps([words(chance, 30) for _ in range(3)]).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        task, text = (message["content"] for message in request["messages"])
        chance, sent, written = random.Random(text), len(task + text) // 4, ANSWER_TOKENS[task.split()[0]]
        answer, pace = "research" if written == 1 else words(chance, written), chance.lognormvariate(0, 0.2)
        reading_s, writing_s = (FIRST_TOKEN_S + sent * PROMPT_TOKEN_S) * pace, written * TOKEN_S * pace
        usage = {"prompt_tokens": sent, "completion_tokens": written, "total_tokens": sent + written}
        reply = {"id": f"reply-{chance.random()}", "model": request["model"]}
        message = {"role": "assistant", "content": answer}
        server_s = reading_s if request.get("stream") else reading_s + writing_s
        time.sleep(NETWORK_S + server_s)
        self.begin("text/event-stream" if request.get("stream") else "application/json", server_s)
        if not request.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            self.wfile.write(json.dumps(reply | {"choices": [choice], "usage": usage}).encode())
            return
        self.event(reply | {"choices": [{"index": 0, "delta": message}]})
        time.sleep(writing_s)
        self.event(reply | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage})

    def begin(self, content_type, server_s=0.0):
        self.send_response_only(200)
        self.send_header("Content-Type", content_type)
        self.send_header("openai-processing-ms", str(round(server_s * 1000)))
        self.end_headers()

    def event(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
