"""One account of what a model call used, for live replies and for other tools' traces.

Providers, gateways and frameworks each divide tokens in their own way. Every reply is brought to this form:

    input  = uncached + cached + cache writes (of which some last an hour)
    output = visible + reasoning

    Anthropic, Bedrock    leave cache reads and writes out of the input
    gateways              include them, and may list them again under Anthropic's names
    Gemini, xAI           leave reasoning out of the output, and count it only in the total
    LangChain             prefixes its cache and reasoning keys with the service tier
    some servers          repeat a running total on every chunk of a stream
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

from stepwise.trace.model import Billing, Span

MAX_COUNT = 10**12
MAX_NAME = 200

_INPUT = ("prompt_tokens", "input_tokens", "promptTokens", "inputTokens", "prompt_token_count", "promptTokenCount")
_OUTPUT = (
    "completion_tokens", "output_tokens", "completionTokens", "outputTokens", "candidates_token_count",
    "candidatesTokenCount",
)  # fmt: skip
_TOTAL = ("total_tokens", "totalTokens", "total_token_count", "totalTokenCount")
_INPUT_DETAILS = ("prompt_tokens_details", "input_tokens_details", "input_token_details", "prompt_token_details")
_OUTPUT_DETAILS = (
    "completion_tokens_details", "output_tokens_details", "output_token_details", "completion_token_details",
)  # fmt: skip
_READ_APART = ("cache_read_input_tokens", "cacheReadInputTokens")
_WRITE_APART = ("cache_creation_input_tokens", "cacheWriteInputTokens")
_READ = (
    "cached_tokens", "cache_read", "flex_cache_read", "priority_cache_read", "prompt_cache_hit_tokens",
    "cached_content_token_count", "cachedContentTokenCount",
)  # fmt: skip
_WRITE = ("cache_write_tokens", "cache_creation", "flex_cache_creation", "priority_cache_creation")
_REASONING = (
    "reasoning_tokens", "reasoning", "flex_reasoning", "priority_reasoning", "thinking_tokens", "thoughts_token_count",
    "thoughtsTokenCount",
)  # fmt: skip
_AUDIO = ("audio_tokens", "audio")
_OPENAI_NAMES = (
    "prompt_tokens", "completion_tokens", "total_tokens", "prompt_tokens_details", "completion_tokens_details",
)  # fmt: skip
_LANGCHAIN_NAMES = ("input_tokens", "output_tokens", "total_tokens", "input_token_details", "output_token_details")
_USUAL_INPUT_DETAILS = frozenset((*_READ, *_WRITE, *_AUDIO))
_BILLED = tuple(Billing.__dataclass_fields__)
_CONVENTIONS = {
    "cache_write": "gen_ai.usage.cache_write.input_tokens",
    "reasoning": "gen_ai.usage.reasoning.output_tokens",
    "model": "gen_ai.response.model",
}
_MESSAGE, _CONTENT = attrgetter("message"), attrgetter("content")
_USAGE = methodcaller("get", "usage_metadata")
_METADATA = attrgetter("generation_info", "message.response_metadata")
_STANDARD_TIERS = ("default", "standard", "auto", "on_demand")


class Usage(NamedTuple):
    """A call's tokens, and what else decides its price. None means that it was not reported."""

    input: int | None = None  # cache reads and writes included
    output: int | None = None  # reasoning included
    cached: int | None = None  # read from the provider's prompt cache
    billing: Billing | None = None

    @classmethod
    def of(cls, span: Span) -> Usage:
        return cls(span.input_tokens, span.output_tokens, span.cached_tokens, span.billing)

    def store_in(self, span: Span) -> None:
        span.input_tokens, span.output_tokens, span.cached_tokens, span.billing = self

    def merged(self, other: Usage) -> Usage:
        """Combine two reports of one call. Counts only grow as a reply arrives, so the larger is the later."""
        return _combined(self, other, max)


NO_USAGE = Usage()


def record_usage(span: Span, reply: Any) -> None:
    """Note the usage in an OpenAI-style or Anthropic-style reply. For a stream, call it with each event in turn."""
    fields = _fields(reply)
    fields = _fields(fields.get("response") or fields.get("message")) or fields  # an event that carries a reply
    if report := fields.get("usage"):
        Usage.of(span).merged(from_report(report)).merged(_described(fields, fields.get("output"))).store_in(span)


def from_langchain(generations: Sequence[Any], llm_output: Mapping[str, Any] | None = None) -> Usage:
    """The usage of a chat model's one generation, or of all the chunks of its stream."""
    messages = [*map(_MESSAGE, generations)]  # a stream has thousands, so no Python code runs for each
    reports = [*map(from_report, filter(None, map(_USAGE, map(vars, messages))))]
    # Chunks should report increments. A prompt is read once, so one that is counted again marks running totals.
    running = len(reports) > 1 and sum(bool(report.input) for report in reports) > 1
    usage = NO_USAGE
    for report in reports:
        usage = _combined(usage, report, max if running else int.__add__)
    metadata: dict[str, Any] = dict(llm_output or {})
    for part in filter(None, chain.from_iterable(map(_METADATA, generations))):
        metadata |= part
    blocks = [*chain.from_iterable(filter(list.__instancecheck__, map(_CONTENT, messages)))]
    # LangChain drops some of what is billed, but passes on the provider's own report of an unstreamed call.
    usage = usage.merged(from_report(_first(metadata, ("token_usage", "usage"))))
    return usage if usage == NO_USAGE else usage.merged(_described(metadata, blocks))


def from_report(report: Any) -> Usage:
    """Read a `usage` object or dict, in the spelling of any provider, gateway or framework."""
    if not (top := _fields(report)):
        return NO_USAGE
    if plain := _without_details(top):
        return plain
    sent, received = _details(top, _INPUT_DETAILS), _details(top, _OUTPUT_DETAILS)
    lifetimes = _fields(top.get("cache_creation") or sent.get("cache_creation_token_details")) or sent
    for_5m, for_1h = (count(lifetimes.get(f"ephemeral_{ttl}_input_tokens")) or 0 for ttl in ("5m", "1h"))
    read_apart, written_apart = _largest(top, _READ_APART), _largest(top, _WRITE_APART)
    reads = [each for each in (read_apart, _largest(sent, _READ), _largest(top, _READ)) if each is not None]
    tier = _first(top, ("service_tier",)) or next((name for name in ("flex", "priority") if name in sent), None)
    return normalised(
        _first(top, _INPUT),
        _first(top, _OUTPUT),
        total=_first(top, _TOTAL),
        cache_apart=bool(read_apart or written_apart) and not sent and "prompt_tokens" not in top,
        cached=max(reads, default=None),
        cache_write=max(written_apart or 0, _largest(sent, _WRITE) or 0, for_5m + for_1h),
        cache_write_1h=for_1h,
        reasoning=_largest(received, _REASONING) or _largest(top, _REASONING),
        input_audio=_largest(sent, _AUDIO),
        output_audio=_largest(received, _AUDIO),
        web_searches=_fields(top.get("server_tool_use")).get("web_search_requests"),
        tier="fast" if top.get("speed") == "fast" else tier,
    )


def _without_details(top: Mapping[str, Any]) -> Usage | None:
    """A quick way to read the usual report, in which every other count is zero or missing. It runs for each call."""
    names = _OPENAI_NAMES if "prompt_tokens" in top else _LANGCHAIN_NAMES
    input, output, total, sent, received = map(top.get, names)
    if not (type(input) is type(output) is type(total) is int and 0 <= min(input, output) <= total < MAX_COUNT):
        return None
    sent, received = sent or {}, received or {}
    if total != input + output or not (type(sent) is type(received) is dict and top.keys() <= set(names)):
        return None
    if any(sent.values()) or any(received.values()) or not sent.keys() <= _USUAL_INPUT_DETAILS:
        return None
    return Usage(input, output, _largest(sent, _READ) if sent else None)


def normalised(
    input: Any,
    output: Any,
    *,
    total: Any = None,
    cache_apart: bool = False,
    cached: Any = None,
    tier: Any = None,
    **counts: Any,
) -> Usage:
    """Build a `Usage` from unchecked values. `counts` are fields of `Billing`.

    `cache_apart` says that the format leaves cache reads and writes out of `input`. A `total` that shows otherwise
    overrides it, as does an input that is too small to hold them.
    """
    input, output, total, cached = count(input), count(output), count(total), count(cached)
    if input is None and output is None:
        return NO_USAGE
    found: dict[str, Any] = {name: number for name, value in counts.items() if (number := count(value))}
    if input is not None:
        cache = (cached or 0) + found.get("cache_write", 0)
        rest = total - input - (output or 0) if total else None
        apart = cache_apart if rest is None else rest == cache != found.get("reasoning") or (cache_apart and rest > 0)
        input += cache if apart or cache > input else 0
        if total and output is not None and (hidden := total - input - output) > 0:
            found.setdefault("reasoning", hidden)
            output += min(hidden, found["reasoning"])
            input = total - output  # what remains is the input of the provider's own tools
    tier = _tier(tier)
    return Usage(input, output, cached, Billing(tier=tier, **found) if found or tier else None)


def answered_as(model: Any, tier: Any = None) -> Usage:
    """The model and service tier that a reply names, to be `merged` with its counts."""
    return _answered_as(model[:MAX_NAME] if type(model) is str and model else None, _tier(tier))


@lru_cache(maxsize=256)
def _answered_as(model: str | None, tier: str | None) -> Usage:
    return Usage(billing=Billing(model=model, tier=tier)) if model or tier else NO_USAGE


def as_attributes(billing: Billing | None) -> dict[str, Any]:
    """For an OpenTelemetry span. What the GenAI conventions have no name for goes under `stepwise.usage`."""
    values = {name: getattr(billing, name) for name in _BILLED} if billing else {}
    return {_CONVENTIONS.get(name, f"stepwise.usage.{name}"): value for name, value in values.items() if value}


def count(value: Any) -> int | None:
    """A count from unchecked JSON, in which it may be a float or, in OTLP, a string. None for anything else."""
    try:
        number = None if value is None or type(value) is bool else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if number is not None and 0 <= number < MAX_COUNT else None


def _described(reply: Mapping[str, Any], blocks: Any) -> Usage:
    """What a reply says outside its usage: the model, the tier, and the searches that the provider ran."""
    usage = answered_as(_first(reply, ("model_name", "model")), reply.get("service_tier"))
    if type(blocks) is list and blocks and (searches := dict(_searches(map(_fields, blocks)))):
        kinds = list(searches.values())
        billing = Billing(web_searches=kinds.count("web_search"), file_searches=kinds.count("file_search"))
        return usage.merged(Usage(billing=billing))
    return usage


def _searches(blocks: Iterable[Mapping[str, Any]]) -> Iterable[tuple[str, str]]:
    """The id and kind of each search. OpenAI bills a `web_search_call` only if it searched, not if it opened a page."""
    for block in blocks:
        kind = block.get("name") if block.get("type") in ("server_tool_use", "server_tool_call") else block.get("type")
        action = _fields(block.get("action") or block.get("args")).get("type", "search")
        if kind in ("web_search", "web_search_call", "file_search", "file_search_call") and action == "search":
            yield str(block.get("id")), str(kind).removesuffix("_call")


def _combined(one: Usage, other: Usage, operation: Any) -> Usage:
    if one is NO_USAGE or other is NO_USAGE or (operation is max and one == other):
        return other if one is NO_USAGE else one
    if one.billing is None and other[:3] == (None, None, None):  # the usual case: counts, and the model's name
        return Usage(*one[:3], other.billing)

    def both(a: Any, b: Any) -> Any:
        return b if a is None else a if b is None else b if type(b) is str else operation(a, b)

    billing = one.billing or other.billing
    if one.billing and other.billing:
        billing = Billing(*(both(getattr(one.billing, name), getattr(other.billing, name)) for name in _BILLED))
    return Usage(both(one.input, other.input), both(one.output, other.output), both(one.cached, other.cached), billing)


def _tier(name: Any) -> str | None:
    return name[:MAX_NAME] if type(name) is str and name and name not in _STANDARD_TIERS else None


def _fields(value: Any) -> Mapping[str, Any]:
    """The items of a dict or the fields of a pydantic model."""
    if isinstance(value, dict):
        return value
    if not hasattr(type(value), "__pydantic_fields_set__"):
        return {}
    return {**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})}


def _details(top: Mapping[str, Any], names: Iterable[str]) -> Mapping[str, Any]:
    details = _fields(_first(top, names))
    return _fields(details.get("raw")) or details  # LangSmith's query API nests them


def _first(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None


def _largest(fields: Mapping[str, Any], names: Iterable[str]) -> int | None:
    if fields.keys().isdisjoint(names):
        return None
    found = [number for name in names if name in fields and (number := count(fields[name])) is not None]
    return max(found) if found else None
