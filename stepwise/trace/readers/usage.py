"""Token counts, which each tool divides in its own way."""

from __future__ import annotations

from typing import Any

from stepwise.trace.readers.raw import NO_USAGE, Usage, count, first, parsed

_CACHED = ("input_cache_read", "input_cached_tokens", "cache_read_input_tokens", "prompt_details.cache_read")


def usage_of(sent: Any, received: Any, cached: Any = None, written: Any = None, *, apart: bool = False) -> Usage:
    """Anthropic counts the prompt's cached tokens `apart`, and some instrumentations pass that on unsaid."""
    sent, cached, written = count(sent), count(cached), count(written)
    extra = (cached or 0) + (written or 0)
    if sent is not None and (apart or extra > sent):
        sent += extra
    return sent, count(received), cached


def from_details(told: Any) -> Usage:
    """Langfuse puts each token under one key, so the input is the sum of the keys that say "input"."""
    if type(told := parsed(told)) is not dict:
        return NO_USAGE
    counts = {key: count(value) or 0 for key, value in told.items()}
    if "input" not in counts and "output" not in counts:
        return from_provider(told)
    sent, received = counts.get("input", 0), counts.get("output", 0)
    if sent + received != counts.get("total"):  # or the other keys are parts of these, as in older SDKs
        sent = sum(tokens for key, tokens in counts.items() if "input" in key)
        received = sum(tokens for key, tokens in counts.items() if "output" in key)
    return usage_of(sent, received, first(counts, _CACHED))


def from_provider(told: Any) -> Usage:
    """As LangChain, OpenAI or Anthropic report it."""
    if type(told) is not dict:
        return NO_USAGE
    details = first(told, ("input_token_details", "prompt_token_details", "prompt_tokens_details"))
    details = details or told.get("input_tokens_details")
    return usage_of(
        first(told, ("input_tokens", "prompt_tokens", "promptTokens")),
        first(told, ("output_tokens", "completion_tokens", "completionTokens")),
        told.get("cache_read_input_tokens", first(details, ("cache_read", "cached_tokens"))),
        told.get("cache_creation_input_tokens"),
        apart="input_tokens" in told and "cache_read_input_tokens" in told,
    )
