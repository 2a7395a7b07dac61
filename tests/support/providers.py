"""Each provider's wire format. A function takes the path and body, and gives JSON or a `Stream`."""

import json
import struct
import zlib
from typing import NamedTuple

from tests.support.answers import USAGE, digest, instance, texts, vector, words

IN, OUT, CACHED = USAGE.values()


class Stream(NamedTuple):
    content_type: str
    head: list[bytes]
    tail: list[bytes]  # what follows the last of the content


def sse(head, tail):
    def encode(event):
        if isinstance(event, str):
            return f"data: {event}\n\n".encode()
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()

    return Stream("text/event-stream", [*map(encode, head)], [*map(encode, tail)])


def tool_calls(body):
    """Every tool on offer is called once, in one turn."""
    if body["messages"][-1]["role"] == "tool":
        return []
    return [
        {
            "index": index,
            "id": f"call_{index}_{digest(texts(body))}",
            "type": "function",
            "function": {
                "name": tool["name"],
                "arguments": json.dumps(instance(tool["parameters"], body, tool["name"])),
            },
        }
        for index, tool in enumerate(entry["function"] for entry in body.get("tools", []))
    ]


def openai_chat(path, body):
    schema = body.get("response_format", {}).get("json_schema")
    calls = tool_calls(body)
    pieces = [] if calls else [json.dumps(instance(schema["schema"], body))] if schema else words(body)
    finish = "tool_calls" if calls else "stop"
    common = {"id": f"chat-{digest(texts(body))}", "created": 1, "model": body["model"]}
    usage = {"prompt_tokens": IN, "completion_tokens": OUT, "total_tokens": IN + OUT}
    usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
    if not body.get("stream"):
        message = {"role": "assistant", "content": "".join(pieces) or None, "tool_calls": calls or None}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return common | {"object": "chat.completion", "choices": [choice], "usage": usage}

    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return common | {"object": "chat.completion.chunk", "choices": [choice]}

    deltas = [{"role": "assistant", "content": ""}, *({"content": piece} for piece in pieces)]
    for call in calls:
        name, arguments = call["function"].values()
        deltas.append({"tool_calls": [call | {"function": {"name": name, "arguments": arguments[:-4]}}]})
        deltas.append({"tool_calls": [{"index": call["index"], "function": {"arguments": arguments[-4:]}}]})
    return sse(map(chunk, deltas), [chunk({}, finish), chunk({}) | {"choices": [], "usage": usage}, "[DONE]"])


def openai_responses(path, body):
    part = {"type": "output_text", "text": "".join(words(body)), "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]}
    usage = {"input_tokens": IN, "output_tokens": OUT, "total_tokens": IN + OUT}
    usage |= {"input_tokens_details": {"cached_tokens": CACHED}, "output_tokens_details": {}}
    whole = {"id": f"resp_{digest(texts(body))}", "object": "response", "created_at": 1}
    whole |= {"model": body["model"], "status": "completed", "output": [item], "usage": usage}
    if not body.get("stream"):
        return whole
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    head = [
        {"type": "response.created", "response": whole | {"output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        {"type": "response.content_part.added", "part": part | {"text": ""}, **place},
        *({"type": "response.output_text.delta", "delta": word, **place} for word in words(body)),
    ]
    return sse(head, [{"type": "response.completed", "response": whole}])


def openai_embeddings(path, body):
    data = [{"object": "embedding", "index": i, "embedding": vector(t)} for i, t in enumerate(texts(body))]
    usage = {"prompt_tokens": IN, "total_tokens": IN}
    return {"object": "list", "model": body["model"], "data": data, "usage": usage}


def anthropic(path, body):
    whole = {"id": f"msg_{digest(texts(body))}", "type": "message", "role": "assistant"}
    whole |= {"model": body["model"], "usage": {"input_tokens": IN, "output_tokens": OUT}}
    if not body.get("stream"):
        return whole | {
            "content": [{"type": "text", "text": "".join(words(body))}],
            "stop_reason": "end_turn",
        }
    deltas = [{"type": "text_delta", "text": word} for word in words(body)]
    head = [
        {"type": "message_start", "message": whole | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
    ]
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": whole["usage"]}
    return sse(head, [{"type": "content_block_stop", "index": 0}, end, {"type": "message_stop"}])


def gemini(path, body):
    def reply(text, **rest):
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **rest}]}

    usage = {"promptTokenCount": IN, "candidatesTokenCount": OUT, "totalTokenCount": IN + OUT}
    if "stream" not in path:
        return reply("".join(words(body)), finishReason="STOP") | {"usageMetadata": usage}
    return sse(map(reply, words(body)), [reply("", finishReason="STOP") | {"usageMetadata": usage}])


def aws_event(name, payload):
    fields = {":event-type": name, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode()) for k, v in fields.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + data
    return frame + struct.pack(">I", zlib.crc32(frame))


def bedrock(path, body):
    usage = {"inputTokens": IN, "outputTokens": OUT, "totalTokens": IN + OUT}
    stop, totals = {"stopReason": "end_turn"}, {"usage": usage, "metrics": {"latencyMs": 1}}
    if "stream" not in path:
        message = {"role": "assistant", "content": [{"text": "".join(words(body))}]}
        return {"output": {"message": message}} | stop | totals
    block = {"contentBlockIndex": 0}
    head = [aws_event("messageStart", {"role": "assistant"})]
    head += [aws_event("contentBlockDelta", block | {"delta": {"text": word}}) for word in words(body)]
    tail = map(aws_event, ["contentBlockStop", "messageStop", "metadata"], [block, stop, totals])
    return Stream("application/vnd.amazon.eventstream", head, list(tail))


def ollama(path, body):
    def line(text, **rest):
        reply = {"model": body["model"], "message": {"role": "assistant", "content": text}, "done": False}
        return json.dumps(reply | rest).encode() + b"\n"

    last = line("", done=True, done_reason="stop", prompt_eval_count=IN, eval_count=OUT)
    return Stream("application/x-ndjson", [*map(line, words(body))], [last])


BY_PATH = {
    "/chat/completions": openai_chat,
    "/responses": openai_responses,
    "/embeddings": openai_embeddings,
    "/v1/messages": anthropic,
    "/v1beta/models/": gemini,
    "/converse": bedrock,
    "/api/chat": ollama,
}
