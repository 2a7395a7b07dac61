"""What the scout found when it went over a finished run again, under settings that the user has not chosen.

A trace says what a call waited for under the run's own settings. `stepwise suggest` also needs what it would have
waited for under others. That depends on the code and on the route taken, and not on the run's data or times. So it is
kept once for each *shape* of run, in `rehearsals/SHAPE.json`, and serves every run of that shape.

A file holds the names of functions, and positions in the shape. It holds no state, prompt, answer or URL.
"""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from stepwise.runtime import files
from stepwise.trace.model import Needs, Span, Trace

FOLDER = "rehearsals"
MAX_FILES = 200
MAX_FILE_BYTES = 2_000_000


@dataclass(frozen=True)
class Declarable:
    """One of the app's functions, or a handler's class, that held calls back and could be declared."""

    name: str
    setting: Literal["read_only", "harmless"]
    steps: list[str]
    site: str | None
    writes: bool = False  # the scout saw it write, or met it behind an approval


@dataclass(frozen=True)
class Variant:
    """What each call would need with every GET declared a read, and these settings too."""

    declared: list[str]
    speculate: bool
    needs: dict[int, Needs]  # by position in the shape. A span that is its own `since` waits for the real run
    inside: list[int] = field(default_factory=list)  # the spans that are, or are in, a declared function


@dataclass(frozen=True)
class Rehearsal:
    version: Literal[1]
    stamp: str  # of the source files and the settings that it holds for
    candidates: list[Declarable] = field(default_factory=list)
    variants: list[Variant] = field(default_factory=list)
    step_ms: float = 0.0  # the CPU time that the scout takes for a step that makes calls, on average


class RunShape:
    """A run's steps and calls in an order that does not depend on timing, and a name for that sequence."""

    def __init__(self, trace: Trace) -> None:
        paths: dict[int | None, tuple[tuple[str, str, int], ...]] = {None: ()}
        seen: Counter[tuple[int | None, str, str]] = Counter()
        asked = [span for span in trace.spans if span.how != "wasted"]
        for span in asked:
            seen[sort := (span.parent, span.kind, span.name)] += 1
            paths[span.id] = (*paths.get(span.parent, ()), (span.kind, span.name, seen[sort]))
        self.spans: list[Span] = sorted(asked, key=lambda span: paths[span.id])
        self.positions = {span.id: position for position, span in enumerate(self.spans)}
        parts = trace.graph, sorted(trace.drawn.items()), [paths[span.id] for span in self.spans]
        self.name = hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]

    def stored(self, needs: dict[int, Needs]) -> dict[int, Needs]:
        """From span ids to positions."""
        return _renumbered(needs, self.positions)

    def restored(self, needs: dict[int, Needs]) -> dict[int, Needs]:
        """From positions to span ids."""
        return _renumbered(needs, {position: span.id for position, span in enumerate(self.spans)})


def _renumbered(needs: dict[int, Needs], numbers: dict[int, int]) -> dict[int, Needs]:
    return {
        numbers[call]: Needs([numbers[each] for each in own.after], None if own.since is None else numbers[own.since])
        for call, own in needs.items()
        if numbers.keys() >= {call, *own.after, call if own.since is None else own.since}
    }


@cache
def _adapter() -> TypeAdapter[Rehearsal]:
    return TypeAdapter(Rehearsal)


def load(home: Path, shape: RunShape) -> Rehearsal | None:
    """None if there is none that this release can read. It can always be made again."""
    try:
        with (home / FOLDER / f"{shape.name}.v1.json").open("rb") as file:
            return _adapter().validate_json(file.read(MAX_FILE_BYTES))
    except (OSError, ValueError):
        return None


def save(home: Path, shape: RunShape, rehearsal: Rehearsal) -> None:
    """Store it, and remove the oldest files beyond the cap. Raises `OSError`."""
    files.make_folder(folder := home / FOLDER)
    draft = folder / f"{shape.name}.{os.getpid()}.tmp"
    with open(draft, "wb", opener=files.opener) as file:
        file.write(_adapter().dump_json(rehearsal, exclude_defaults=True))
    draft.replace(folder / f"{shape.name}.v1.json")
    for old in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-MAX_FILES]:
        old.unlink(missing_ok=True)
