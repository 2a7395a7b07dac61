"""Writes the same spans as each of the other tools would. Times are milliseconds since `EPOCH_S`."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

EPOCH_S = 1_750_000_000


@dataclass
class Item:
    id: int
    parent: int | None
    kind: str  # chain, llm, tool or retriever
    name: str
    start: float
    end: float | None
    tokens: tuple[int, int] | None = None
    asked: str | None = None
    answered: str | None = None
    error: str | None = None
    trace: int = 1


def agent():
    """1,000 ms and 300 + 30 tokens. The run and its steps repeat the tokens below them, as the services do."""
    return [
        Item(1, None, "chain", "support", 0, 1000, (300, 30)),
        Item(2, 1, "chain", "plan", 0, 400, (100, 10)),
        Item(3, 2, "llm", "small", 10, 390, (100, 10), "Where is order 7?", "Look it up."),
        Item(4, 1, "chain", "act", 400, 500),
        Item(5, 4, "tool", "lookup", 410, 490, None, "order 7", "in Leeds"),
        Item(6, 1, "chain", "reply", 500, 1000, (200, 20)),
        Item(7, 6, "llm", "large", 510, 990, (200, 20), "It is in Leeds. Reply.", "It is in Leeds, café."),
    ]


def _hex(number, width=16):
    return None if number is None else f"{number:0{width}x}"


def _us(ms):
    return EPOCH_S * 10**6 + round(ms * 1000)


def _iso(ms):
    return None if ms is None else (datetime.fromtimestamp(EPOCH_S, UTC) + timedelta(milliseconds=ms)).isoformat()


def _turn(role, text):
    return text and [{"role": role, "content": text}]


def _parts(role, text):
    return text and json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])


def genai(item):
    operation = {"chain": "invoke_agent", "llm": "chat", "tool": "execute_tool", "retriever": "retrieval"}[item.kind]
    found = {"gen_ai.operation.name": operation}
    found |= zip(("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"), item.tokens or (), strict=False)
    if item.kind != "llm":
        return found | {"gen_ai.tool.call.arguments": item.asked, "gen_ai.tool.call.result": item.answered}
    return found | {
        "gen_ai.request.model": item.name,
        "gen_ai.input.messages": _parts("user", item.asked),
        "gen_ai.output.messages": _parts("assistant", item.answered),
    }


def openinference(item):
    found = {"openinference.span.kind": item.kind.upper()}
    found |= zip(("llm.token_count.prompt", "llm.token_count.completion"), item.tokens or (), strict=False)
    if item.kind != "llm":
        return found | {"input.value": item.asked, "output.value": item.answered}
    return found | {
        "llm.model_name": item.name,
        "llm.input_messages.0.message.content": item.asked,
        "llm.output_messages.0.message.content": item.answered,
    }


def openllmetry(item):
    found = dict(zip(("gen_ai.usage.prompt_tokens", "gen_ai.usage.completion_tokens"), item.tokens or (), strict=False))
    if item.kind != "llm":
        said = {"chain": "task", "tool": "tool", "retriever": "vector_db_retrieve"}[item.kind]
        texts = {"traceloop.entity.input": item.asked, "traceloop.entity.output": item.answered}
        return found | texts | {"traceloop.span.kind": said, "traceloop.entity.name": item.name}
    return found | {
        "llm.request.type": "chat",
        "gen_ai.request.model": item.name,
        "gen_ai.prompt.0.content": item.asked,
        "gen_ai.completion.0.content": item.answered,
    }


def langfuse_sdk(item):
    told = {"type": "generation" if item.kind == "llm" else item.kind, "input": item.asked, "output": item.answered}
    told["usage_details"] = item.tokens and json.dumps(dict(zip(("input", "output"), item.tokens, strict=True)))
    return {f"langfuse.observation.{key}": value for key, value in told.items()}


def otlp_span(item, attributes):
    return {
        "traceId": _hex(item.trace, 32),
        "spanId": _hex(item.id),
        "parentSpanId": _hex(item.parent) or "",
        "name": item.name,
        "startTimeUnixNano": str(_us(item.start) * 1000),
        "endTimeUnixNano": "0" if item.end is None else str(_us(item.end) * 1000),
        "attributes": [
            {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
            for key, value in attributes.items()
            if value is not None
        ],
        "status": {"code": 2, "message": item.error} if item.error else {},
    }


def otlp_document(**spans_by_scope):
    scopes = [{"scope": {"name": name}, "spans": spans} for name, spans in spans_by_scope.items()]
    return {"resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": scopes}]}


def otlp(items, names=genai):
    return otlp_document(app=[otlp_span(item, names(item)) for item in items])


def jaeger(items):
    def span(item):
        tags = openllmetry(item) | ({"error": True, "otel.status_description": item.error} if item.error else {})
        link = {"refType": "CHILD_OF", "traceID": _hex(item.trace, 32), "spanID": _hex(item.parent)}
        return {
            "traceID": _hex(item.trace, 32),
            "spanID": _hex(item.id),
            "operationName": item.name,
            "references": [link] if item.parent else [],
            "startTime": _us(item.start),
            "duration": None if item.end is None else _us(item.end) - _us(item.start),
            "tags": [{"key": key, "value": value} for key, value in tags.items() if value is not None],
        }

    return {"data": [{"spans": list(map(span, items)), "processes": {}}]}


def langsmith(items):
    def run(item):
        model = item.kind == "llm"
        sent, received = item.tokens or (0, 0)
        return {
            "id": _hex(item.id),
            "trace_id": _hex(item.trace, 32),
            "parent_run_id": _hex(item.parent),
            "name": item.name,
            "run_type": item.kind,
            "start_time": _iso(item.start),
            "end_time": _iso(item.end),
            "prompt_tokens": sent,
            "completion_tokens": received,
            "inputs": {"messages": _turn("user", item.asked)} if model else {"input": item.asked},
            "outputs": {"generations": [[{"text": item.answered}]]} if model else {"output": item.answered},
            "error": item.error,
        }

    return list(map(run, items))


def langfuse(items):
    def observation(item):
        return {
            "id": _hex(item.id),
            "traceId": _hex(item.trace, 32),
            "parentObservationId": _hex(item.parent),
            "type": "GENERATION" if item.kind == "llm" else item.kind.upper(),
            "name": item.name,
            "startTime": _iso(item.start),
            "endTime": _iso(item.end),
            "usageDetails": dict(zip(("input", "output"), item.tokens or (), strict=False)),
            "input": json.dumps(_turn("user", item.asked)) if item.kind == "llm" else item.asked,
            "output": item.answered,
            "level": "ERROR" if item.error else "DEFAULT",
            "statusMessage": item.error,
        }

    return {"observations": list(map(observation, items))}


WRITERS = {
    "genai": otlp,
    "openinference": lambda items: otlp(items, openinference),
    "openllmetry": lambda items: otlp(items, openllmetry),
    "langfuse_sdk": lambda items: otlp(items, langfuse_sdk),
    "jaeger": jaeger,
    "langsmith": langsmith,
    "langfuse": langfuse,
}
