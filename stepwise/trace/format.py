"""The trace file: JSON Lines, holding any number of runs.

    {"version":1,"spans":2,"run":{"id":"9f2c…","graph":"support",…}}
    {"id":1,"parent":null,"kind":"step",…}
    {"id":2,"parent":1,"kind":"model",…}

A span has its own line, so a cut-off file loses only its tail. Fields at their defaults are left out, which
makes those defaults part of the format. Readers ignore fields that they do not know.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stepwise.errors import StepwiseError
from stepwise.trace.model import Span, Trace

VERSION = 1
MAX_FILE_BYTES = 256_000_000
MAX_DAMAGED = 100
MAX_NUMBER = 1e12  # in milliseconds, thirty years

_NEXT_VALUE = re.compile(r"[^\s,\[\]]")  # records saved as one array read the same
_NEXT_RECORD = re.compile(r"^\{", re.MULTILINE)


@dataclass
class Loaded:
    """A run as read from a file, with what was wrong with it."""

    trace: Trace
    warnings: list[str] = field(default_factory=list)


@cache
def _adapters() -> tuple[TypeAdapter[Trace], TypeAdapter[Span]]:
    return TypeAdapter(Trace), TypeAdapter(Span)


def encode(trace: Trace) -> bytes:
    runs, spans = _adapters()
    run = runs.dump_json(replace(trace, spans=[]), exclude_defaults=True, warnings=False)
    head = b'{"version":%d,"spans":%d,"run":%s}' % (VERSION, len(trace.spans), run)
    dump = spans.serializer.to_json
    lines = [dump(span, exclude_defaults=True, warnings=False) for span in trace.spans]
    return b"\n".join([head, *lines, b""])


def read(path: Path) -> list[Loaded]:
    """The runs in a file, in the order written. There is at least one."""
    return decode(text_of(path), str(path))


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = b"" if (large := path.stat().st_size > MAX_FILE_BYTES) else file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise StepwiseError(f"{path} cannot be read: {error.strerror}.") from error
    if large:
        raise StepwiseError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for a trace file.")
    return data.decode(json.detect_encoding(data), errors="replace")


def decode(text: str, source: str) -> list[Loaded]:
    runs: list[tuple[Loaded, int]] = []
    current: Loaded | None = None
    damaged, cause = 0, "holds no readable stepwise trace in UTF-8 JSON" if text.strip() else "is empty"
    for record in _records(text):
        try:
            if "run" in record and "version" in record:
                current = None  # a damaged head must not give its spans to the run before it
                current = Loaded(_run(record, source))
                runs.append((current, int(record.get("spans", 0))))
            elif current is not None:
                current = _add(current, _checked(_adapters()[1].validate_python(record)))
            else:
                damaged += not runs
        except (ValueError, TypeError, OverflowError) as error:
            damaged, cause = damaged + 1, f"has a damaged run record ({_fault(error)})"
        if damaged > MAX_DAMAGED and not runs:
            break
    if not runs:
        raise StepwiseError(f"{source} {cause}. Give a run's id, or a file from the trace store.")
    for loaded, expected in runs:
        if (found := len(loaded.trace.spans)) < expected:
            loaded.warnings.append(f"{source} is cut off or damaged: read {found} of {expected} spans.")
    if damaged and not runs[-1][0].warnings:
        runs[-1][0].warnings.append(f"{source} is cut off or damaged: some records were skipped.")
    return [loaded for loaded, _ in runs]


def _fault(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return "a number is missing or out of range"
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"


def _add(loaded: Loaded, span: Span) -> Loaded | None:
    """Ids only rise within a run, so a fall means that the next run's head was lost."""
    if loaded.trace.spans and span.id <= loaded.trace.spans[-1].id:
        return loaded if span.id > 1 else None
    loaded.trace.spans.append(span)
    return loaded


def _records(text: str) -> Iterator[dict[str, Any]]:
    """Each JSON object in turn, however it is indented, and an empty one for each stretch of damage."""
    decoder, failures = json.JSONDecoder(), 0
    found = _NEXT_VALUE.search(text)
    while found and failures <= MAX_DAMAGED:  # each failure costs a scan of the text, for its line number
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            value, failures = None, failures + 1
            found = _NEXT_RECORD.search(text, found.end())
        else:
            found = _NEXT_VALUE.search(text, end)
        yield value if isinstance(value, dict) else {}


def _run(record: dict[str, Any], source: str) -> Trace:
    if int(record["version"]) != VERSION:
        raise StepwiseError(
            f"{source} is in trace format {record['version']!r:.20}, and this stepwise reads {VERSION}. "
            "Upgrade stepwise-agents."
        )
    trace = _adapters()[0].validate_python(record["run"])
    _in_range(trace.total_ms, trace.scout_ms, trace.started_at * 10, trace.within_ms)
    trace.spans = []
    return trace


def _checked(span: Span) -> Span:
    _in_range(span.start_ms, span.end_ms, span.asked_ms, span.got_ms, span.queue_ms)
    _in_range(span.network_ms, span.connect_ms, span.first_token_ms, span.retry_ms)
    _in_range(span.input_tokens, span.output_tokens, span.cached_tokens, span.retries)
    if told := span.served:
        _in_range(told.prefill_ms, told.decode_ms, told.held_ms, told.evaluated_tokens, told.reused_tokens)
        _in_range(told.pooled, told.pool_limit, told.watts)
    if shape := span.outline:
        _in_range(shape.chars, shape.system_chars, *shape.tools.values())
    return span


def _in_range(*numbers: float | None) -> None:
    for number in numbers:
        if number is not None and not abs(number) < MAX_NUMBER:  # NaN fails too
            raise ValueError("out of range")
