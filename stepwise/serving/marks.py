"""Cache marks and keys for Anthropic and OpenAI.

A write costs 1.25 times plain input and a read 0.1, so one hit repays three writes, and a mark on
a prompt that never recurs is a loss. A prefix is therefore marked on evidence: it was sent before
within the cache's lifetime, or it is a conversation that is growing. A request that carries marks
of its own gets none of ours, so their count and the order of their lifetimes stay the user's.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from stepwise.serving.bodies import Json
from stepwise.serving.formats.events import blocks_of
from stepwise.serving.history import Sent, digest
from stepwise.serving.prompts import BLOCK_MARKS, BYTES_PER_TOKEN, Place, Prompt, unmarked
from stepwise.serving.urls import Format

MARKS = (*BLOCK_MARKS, "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")
_LISTS = ("tools", "system", "messages", "input", "content", "output")
_STANDING = ("tools", "system", "developer")


def lifetime_s(request: Json, form: Format) -> float:
    return 1800 if form != "messages" and _takes_breakpoints(request) else 300


def least_size(form: Format) -> int:
    """The shortest prefix worth a mark. One under a model's own minimum is ignored, and costs nothing."""
    return BYTES_PER_TOKEN * (512 if form == "messages" else 1024)


def without_marks(request: Json) -> Json:
    """The request for an endpoint that may reject them. Schemas and tool arguments are left alone."""
    return _stripped({name: value for name, value in request.items() if name not in MARKS})


def _stripped(holder: Json) -> Json:
    return {
        name: [_stripped(item) if isinstance(item, dict) else item for item in value]
        if name in _LISTS and isinstance(value, list) and holder.get("type") != "tool_use"
        else value
        for name, value in unmarked(holder).items()
    }


def mark(request: Json, form: Format, prompt: Prompt, earlier: list[Sent], tenant: str | None) -> tuple[Json, int]:
    """The request with its marks, and how many of the prompt's parts it will leave in the cache."""
    least = least_size(form)
    if prompt.size < least:
        return request, 0
    standing = next((n for n, part in enumerate(prompt.parts) if part.role not in _STANDING), len(prompt.parts))
    own = _stripped(request) != request or "prompt_cache_options" in request
    if form != "messages" and "prompt_cache_key" not in request:
        opening = [part.forward for part in prompt.parts[: standing or 1]]
        request = request | {"prompt_cache_key": f"stepwise-{digest(tenant, opening)}"}
    if own or (form != "messages" and not _takes_breakpoints(request)):
        return request, len(prompt.parts)
    written = 0
    for count in sorted(set(_ends(request, form, prompt, earlier, standing))):
        if prompt.size_of(count) >= least and (marked := _marked(request, form, prompt.parts[count - 1].place)):
            request, written = marked, count
    return request, written


def _ends(request: Json, form: Format, prompt: Prompt, earlier: list[Sent], standing: int) -> Iterator[int]:
    """At most three prefixes, in parts: what all calls share, what was last shared, and the whole."""
    counts = [prompt.equal_parts(sent.prompt) for sent in earlier]
    shared = max(counts, default=0)
    yield from (min(shared, standing), shared)
    if form == "messages":  # OpenAI marks the end of each prompt itself
        grows = any(count == len(sent.prompt.parts) for count, sent in zip(counts, earlier, strict=True))
        last = blocks_of(request["messages"][-1]["content"])
        if grows or any(block["type"] == "tool_result" for block in last):
            yield len(prompt.parts)


def _takes_breakpoints(request: Json) -> bool:
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", str(request.get("model")))
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)


def _marked(request: Json, form: Format, place: Place) -> Json | None:
    """A copy of the request with a mark on one block, if that block can take one."""
    name, index, number = place
    if form == "messages" and name in ("tools", "system"):
        blocks = _marked_blocks(request[name], form, number)
        return request | {name: blocks} if blocks else None
    if name not in ("messages", "input") or isinstance(request[name], str) or number < 0:
        return None
    messages = list(request[name])
    if form == "responses" and messages[index].get("role") == "assistant":
        return None
    if not (blocks := _marked_blocks(messages[index]["content"], form, number)):
        return None
    messages[index] = messages[index] | {"content": blocks}
    return request | {name: messages}


def _marked_blocks(content: Any, form: Format, number: int) -> list[Json] | None:
    blocks = blocks_of(content)
    block = blocks[number]
    if block.get("type") in ("thinking", "redacted_thinking", "refusal") or block.get("text") == "":
        return None
    if block.get("defer_loading"):  # a tool that is not part of the prompt until it is searched for
        return None
    if form == "messages":
        blocks[number] = block | {"cache_control": {"type": "ephemeral"}}
    else:
        kind = "input_text" if form == "responses" and isinstance(content, str) else block["type"]
        blocks[number] = block | {"type": kind, "prompt_cache_breakpoint": {"mode": "explicit"}}
    return blocks
