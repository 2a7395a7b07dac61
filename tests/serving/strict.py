"""A stand-in for OpenAI and Anthropic that refuses what their documents forbid, and keeps a prompt cache.

Requests are checked against the request types of the providers' own SDKs, with unknown fields refused.
"""

import collections.abc
import json
import threading
import types
import typing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from typing_extensions import get_type_hints, is_typeddict

from tests.support import providers
from tests.support.answers import instance

TYPES = {
    "/v1/chat/completions": CompletionCreateParamsBase,
    "/v1/responses": ResponseCreateParamsBase,
    "/v1/messages": MessageCreateParamsBase,
}
LEAST_CACHED = 4096  # characters, for 1,024 tokens


def fits(value, kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        fields = get_type_hints(kind)
        required = [
            name for name, hint in get_type_hints(kind, include_extras=True).items() if "Required[" in str(hint)
        ]
        known = isinstance(value, dict) and set(required) <= value.keys() <= fields.keys()
        return known and all(fits(item, fields[name]) for name, item in value.items())
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is dict:
        return isinstance(value, dict)
    if (origin and issubclass(origin, collections.abc.Iterable)) or "SequenceNotStr" in str(origin):
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return isinstance(value, (int, float) if kind is float else kind)


def blocks(body):
    """Each block of an Anthropic request in the order cached, as text, and whether it is marked."""
    contents = [body.get("tools", []), body.get("system", []), *(m["content"] for m in body["messages"])]
    for content in contents:
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            yield (
                json.dumps({k: v for k, v in block.items() if k != "cache_control"}),
                "cache_control" in block,
            )


def complaint(path, body, marks):
    text = json.dumps(body)
    if not fits({name: value for name, value in body.items() if name != "stream"}, TYPES[path]):
        return "the request does not fit the SDK's types"
    if not marks and ("prompt_cache" in text or "cache_control" in text):
        return "unknown field"
    if text.count('"cache_control"') > 4 or text.count('"prompt_cache_breakpoint"') > 3:
        return "too many breakpoints"
    if "prompt_cache_breakpoint" in text and body["model"] < "gpt-5.6":
        return "this model takes no breakpoints"
    if len(body.get("prompt_cache_key", "")) > 64:
        return "prompt_cache_key is too long"
    if path == "/v1/messages" and '"text": ""' in text:
        return "text blocks must not be empty"
    return None


def anthropic_reply(body, usage):
    """Calls every tool once, or else answers in text or in the schema asked for."""
    content = [{"type": "text", "text": "said ok"}]
    if shape := body.get("output_config", {}).get("format"):
        content = [{"type": "text", "text": json.dumps(instance(shape["schema"], body))}]
    elif body.get("tools") and "tool_result" not in json.dumps(body["messages"][-1]):
        call = {"type": "tool_use"}
        content = [
            call | {"id": f"toolu_{n}", "name": tool["name"], "input": instance(tool["input_schema"], body)}
            for n, tool in enumerate(body["tools"])
        ]
    stop = {"stop_reason": "tool_use" if content[0]["type"] == "tool_use" else "end_turn"}
    whole = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "usage": usage}
    if not body.get("stream"):
        return whole | stop | {"content": content}
    head = [{"type": "message_start", "message": whole | {"content": []}}, {"type": "ping"}]
    for index, block in enumerate(content):
        is_text = block["type"] == "text"
        data = block["text"] if is_text else json.dumps(block["input"])
        kind, field = ("text_delta", "text") if is_text else ("input_json_delta", "partial_json")
        empty = block | ({"text": ""} if is_text else {"input": {}})
        head.append({"type": "content_block_start", "index": index, "content_block": empty})
        for piece in (data[:4], data[4:]):
            head.append({"type": "content_block_delta", "index": index, "delta": {"type": kind, field: piece}})
        head.append({"type": "content_block_stop", "index": index})
    end = {"type": "message_delta", "delta": stop, "usage": usage}
    return providers.sse(head, [end, {"type": "message_stop"}])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers), None))
        self.reply(self.server.status, {"data": [{"id": "served-model"}]})

    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.seen.append((path, dict(self.headers), body))
        if problem := complaint(path, body, server.marks):
            server.complaints.append((problem, body))
        if problem or server.status != 200:
            return self.reply(400 if problem else server.status, {"error": {"message": problem or "scripted"}})
        usage, written = server.look_up(body) if path == "/v1/messages" else (None, [])
        server.before_reply(body)
        server.cache.update(written)  # an entry can be read only once its reply has begun
        serve = next(serve for part, serve in providers.BY_PATH.items() if part in path)
        self.reply(200, anthropic_reply(body, usage) if usage else serve(path, body))

    def reply(self, status, reply):
        streamed = isinstance(reply, providers.Stream)
        self.send_response_only(status)
        self.send_header("content-type", reply.content_type if streamed else "application/json")
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(b"".join(reply.head) if streamed else json.dumps(reply).encode())
        if streamed and self.server.before_the_end():
            self.wfile.write(b"".join(reply.tail))


class Strict(ThreadingHTTPServer):
    """`marks` is whether it knows cache marks. `before_the_end` may return False to cut a stream off."""

    def __init__(self, marks=True, status=200, before_reply=lambda body: None, before_the_end=lambda: True):
        super().__init__(("127.0.0.1", 0), Handler)
        self.marks, self.status, self.before_reply, self.before_the_end = (
            marks,
            status,
            before_reply,
            before_the_end,
        )
        self.seen, self.complaints, self.cache, self.usages = [], [], set(), []
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def bodies(self):
        return [body for _, _, body in self.seen if body]

    def look_up(self, body):
        prefixes, marked = [""], []
        for block, is_marked in blocks(body):
            prefixes.append(prefixes[-1] + block)
            if is_marked and len(prefixes[-1]) >= LEAST_CACHED:
                marked.append(len(prefixes) - 1)
        looked = [prefix for end in marked for prefix in prefixes[max(end - 20, 0) : end + 1]]
        read = max((len(prefix) for prefix in looked if prefix in self.cache), default=0) // 4
        through = len(prefixes[marked[-1]]) // 4 if marked else 0
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": through - read}
        self.usages.append(usage | {"input_tokens": len(prefixes[-1]) // 4 - through, "output_tokens": 3})
        return self.usages[-1], [prefixes[end] for end in marked]

    def bill(self):
        """What the input cost, as a share of what it would with no cache."""
        prices = {"input_tokens": 1, "cache_creation_input_tokens": 1.25, "cache_read_input_tokens": 0.1}
        counts = [(usage[name], price) for usage in self.usages for name, price in prices.items()]
        return sum(count * price for count, price in counts) / sum(count for count, _ in counts)

    def close(self):
        self.shutdown()
        self.server_close()
