"""When the scout rests on a graph, because it has found nothing there to start early, and what ends its rest.

The rest covers only what those fruitless runs did. A step that none of them reached wakes the scout as it begins. A
step that does much more than in any of them, as when a loop first gets several items, brings it back for the next runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from langgraph.constants import START

from stepwise.run.state import Step
from stepwise.settings.options import Settings
from stepwise.trace.model import Span

FRUITLESS_RUNS = 2
FRUITLESS_RUNS_WHILE_LEARNING = 8
MOST_PATIENCE = 32
MAX_SEEN_STEPS = 2048

Work = dict[str, tuple[int, int]]  # by step's name, the most calls and the most repeated reads in one execution of it


class Rest:
    """One graph's. Runs on any thread update it with no lock, since a lost update costs nothing but speed."""

    def __init__(self) -> None:
        self.fruitless = 0  # how many runs in a row the scout gained nothing in
        self.patience = FRUITLESS_RUNS  # how many it takes. It doubles each time that a rest ends too soon
        self._seen: Work = {}  # in such runs

    def has_begun(self, settings: Settings) -> bool:
        return self.fruitless >= max(self.patience, FRUITLESS_RUNS_WHILE_LEARNING * settings.speculate)

    def covers(self, steps: Iterable[Step]) -> bool:
        return all(step.name in self._seen or step.name == START for step in steps)

    def looked(self, spans: list[Span], *, fruitful: bool) -> None:
        """Note a run that the scout was in."""
        self.fruitless = 0 if fruitful else self.fruitless + 1
        if not fruitful:
            self._seen = _work_in(spans, dict(self._seen) if len(self._seen) < MAX_SEEN_STEPS else {})

    def went_by(self, spans: list[Span]) -> None:
        """Note a run that the scout rested in."""
        for step, (calls, repeats) in _work_in(spans, {}).items():
            most_calls, most_repeats = self._seen.get(step, (0, 0))
            if calls >= max(1, 2 * most_calls) or (repeats and not most_repeats):
                self.patience = min(MOST_PATIENCE, 2 * self.patience) if self.fruitless else self.patience
                self.fruitless = 0
                return


def _work_in(spans: list[Span], work: Work) -> Work:
    """Add one run to `work`. An HTTP request inside a retriever or a tool is part of that call."""
    calls, repeats = Counter[int | None](), Counter[int | None]()  # by the id of a step's span
    step_of: dict[int | None, int | None] = {}
    for span in spans:
        step = step_of[span.id] = span.id if span.kind == "step" else step_of.get(span.parent)
        if span.kind != "step":
            calls[step] += span.parent == step or span.kind != "http"
            repeats[step] += span.repeats is not None
    for span in spans:
        if span.kind == "step":
            most_calls, most_repeats = work.get(span.name, (0, 0))
            work[span.name] = max(most_calls, calls[span.id]), max(most_repeats, repeats[span.id])
    return work
