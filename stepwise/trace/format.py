"""The trace file: JSON Lines, holding any number of runs.

    {"version":4,"spans":2,"run":{"id":"9f2c…","graph":"support",…}}
    {"id":1,"parent":null,"kind":"step",…}
    {"id":2,"parent":1,"kind":"model",…}

A span has its own line, so a cut-off file loses only its tail. Fields at their defaults are left out, which
makes those defaults part of the format. Readers ignore fields that they do not know.

Version 2 has keyed digests where version 1 had plain ones. A value shows which it is, so version 1 reads as it stands.
Version 3 adds `billing` to a span and `metadata` to a run. An earlier trace is priced by its three counts of tokens.
Version 4 adds data dependencies, the first token, and the times of SQL and the checkpointer, which is in the total.
It also adds the saving that `stepwise compare` measured.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NotRequired

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator
from typing_extensions import TypedDict

from stepwise.runtime.errors import StepwiseError
from stepwise.trace.model import Billing, How, Kind, Span, Status, Trace
from stepwise.trace.served import Served

VERSION = 4
MAX_FILE_BYTES = 256_000_000
MAX_DAMAGED = 100
MAX_NUMBER = 10**12  # in milliseconds, thirty years
MAX_EPOCH_S = 10**11

_NEXT_VALUE = re.compile(r"[^\s,\[\]]")  # records saved as one array read the same
_NEXT_RECORD = re.compile(r"^\{", re.MULTILINE)
_RUN_BREAK = re.compile(rb'\n(?=\{"version":)')


@dataclass
class Loaded:
    """A run as read from a file, with what was wrong with it."""

    trace: Trace
    warnings: list[str] = field(default_factory=list)


@cache
def _adapters() -> tuple[TypeAdapter[Trace], TypeAdapter[Span]]:
    return TypeAdapter(Trace), TypeAdapter(Span)


@dataclass
class _Head:
    version: Literal[1, 2, 3, 4]
    spans: int
    run: Trace


class _Brief(TypedDict):
    """What a span's time, tokens and price are taken from."""

    id: int
    parent: int | None
    kind: Kind
    name: str
    start_ms: float
    end_ms: float
    asked_ms: float | None
    got_ms: float | None
    how: NotRequired[How]
    status: NotRequired[Status]
    input_tokens: NotRequired[int | None]
    output_tokens: NotRequired[int | None]
    cached_tokens: NotRequired[int | None]
    served: NotRequired[Served | None]
    billing: NotRequired[Billing | None]
    provider: NotRequired[str | None]
    host: NotRequired[str | None]
    latency: NotRequired[str | None]


@cache
def _validator(kind: Any) -> SchemaValidator:
    """One that also refuses any number that is out of range or not a number, in whatever field."""

    def bounded(schema: Any) -> Any:
        if isinstance(schema, list):
            return [bounded(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        limits = {"gt": -MAX_NUMBER, "lt": MAX_NUMBER} if schema.get("type") in ("int", "float") else {}
        return {key: bounded(value) for key, value in schema.items()} | limits

    return SchemaValidator(bounded(TypeAdapter(kind).core_schema))


def encode(trace: Trace) -> bytes:
    runs, spans = _adapters()
    run = runs.dump_json(trace, exclude={"spans"}, exclude_defaults=True, warnings=False)
    head = b'{"version":%d,"spans":%d,"run":%s}' % (VERSION, len(trace.spans), run)
    dump = spans.serializer.to_json
    lines = [dump(span, exclude_defaults=True, warnings=False) for span in trace.spans]
    return b"\n".join([head, *lines, b""])


def read(path: Path, *, brief: bool = False) -> list[Loaded]:
    """The runs in a file, in the order written. There is at least one.

    `brief` is for sums over many runs. It is twice as fast, and may leave a span's other fields at their defaults.
    """
    data = _bytes_of(path)
    return _as_written(data, brief) or decode(_text(data), str(path))


def _as_written(data: bytes, brief: bool) -> list[Loaded] | None:
    """Twice as fast as `decode`, for a file that is whole and has not been saved anew. None for any other."""
    runs = []
    try:
        for run in _RUN_BREAK.split(data):
            first, _, rest = run.rstrip().partition(b"\n")
            head, listed = _validator(_Head).validate_json(first), b"[%s]" % rest.replace(b"\n", b",")
            spans = _validator(list[_Brief] if brief else list[Span]).validate_json(listed)
            head.run.spans = [Span(**fields) for fields in spans] if brief else spans
            ids = [span.id for span in head.run.spans]
            if len(ids) != head.spans or ids != sorted(set(ids)) or abs(head.run.started_at) >= MAX_EPOCH_S:
                return None
            runs.append(Loaded(head.run))
    except ValidationError:
        return None
    return runs


def text_of(path: Path) -> str:
    return _text(_bytes_of(path))


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def _bytes_of(path: Path) -> bytes:
    try:
        if path.stat().st_size <= MAX_FILE_BYTES:
            return path.read_bytes()
    except OSError as error:
        raise StepwiseError(f"{path} cannot be read: {error.strerror}.") from error
    raise StepwiseError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for a trace file.")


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
                current = _add(current, _validator(Span).validate_python(record))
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
    if not 1 <= int(record["version"]) <= VERSION:
        raise StepwiseError(
            f"{source} is in trace format {record['version']!r:.20}, and this stepwise reads up to {VERSION}. "
            "Upgrade stepwise-agents."
        )
    trace: Trace = _validator(Trace).validate_python(record["run"])
    if abs(trace.started_at) >= MAX_EPOCH_S:
        raise ValueError("out of range")
    trace.spans = []
    return trace
