"""Jobs as CSV, with a column for each key of their inputs and results."""

from __future__ import annotations

import csv
import io
import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

MAX_COLUMNS = 200
_FIRST = ("id", "status", "error")
_NESTED = ("input", "result")
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(r"[\t\r\n']|\s*[-=+@\uff1d\uff0b\uff0d\uff20]|\s*(?i:true|false|[$(.]?\d[-+\d\s.,:/%e)]*)\s*\Z")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # the output may be a terminal


def print_csv(jobs: Callable[[], Iterable[dict[str, Any]]]) -> None:
    """`jobs` is read twice: for the columns, and for the rows."""
    keys: dict[str, dict[str | None, None]] = {name: {} for name in _NESTED}
    for job in jobs():
        for name in _NESTED:
            if job[name] is not None and len(keys[name]) <= MAX_COLUMNS:
                keys[name] |= dict.fromkeys(job[name] if isinstance(job[name], dict) else [None])
    columns: list[tuple[str, str | None]] = [(name, None) for name in _FIRST]
    for name, found in keys.items():
        columns += [(name, key) for key in ([None] if None in found or len(found) > MAX_COLUMNS else found)]
    # Excel needs the BOM to read UTF-8.
    out = io.TextIOWrapper(sys.stdout.buffer, "utf-8-sig", errors="replace", newline="")
    writer = csv.writer(out, quoting=csv.QUOTE_ALL)
    writer.writerow(_cell(name if key is None else f"{name}.{key}") for name, key in columns)
    for job in jobs():
        writer.writerow(_cell(job[name] if key is None else (job[name] or {}).get(key)) for name, key in columns)
    out.detach().flush()


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], value)
    return f"'{text}" if _NOT_TEXT.match(text) else text
