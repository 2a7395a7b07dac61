"""When the scout reads: at each tick, at an answer that something waits for, and at a call that it did not foresee.

Reading costs CPU that the real run shares, so it has a budget, and the scout rests where it finds nothing.
"""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Any

from stepwise.calls.request import Effect
from stepwise.calls.table import Entry
from stepwise.graph import history
from stepwise.graph.dependencies import Dependencies
from stepwise.graph.foresight import Foresight, Outlook
from stepwise.graph.launching import Launcher
from stepwise.graph.marker import Record
from stepwise.trace.model import Decision

if TYPE_CHECKING:
    from stepwise.graph.level import Level
    from stepwise.graph.run import Run
    from stepwise.graph.step import Made, Step

SHARE_OF_RUN = 0.03  # the budget grows by this much of the time that the run has taken
TRIES = 3


class Scouting:
    def __init__(self, run: Run, record: Record) -> None:
        self.run, self.record, self.settings = run, record, run.settings
        useful = (
            self.settings.call_ahead
            or self.settings.merge
            or self.settings.early_steps
            or self.settings.early_tools
        )
        self.off = self.settings.mode == "off" or not useful
        self.awake = not self.off and not record.dormant(self.settings)
        self.lock = threading.Lock()
        self.busy = False  # the real run has made a call or had an effect
        self.looked_ms = 0.0
        self.outlooks: list[Outlook] = []
        self.foresights = [Foresight(run), Foresight(run, guessing=True)]
        self.dependencies = Dependencies(run)
        self.launcher = Launcher(run)
        self.calls: dict[str, int] = {}
        self._spent_s = 0.0
        self._idle: tuple[Level, int] | None = None
        self._keys: set[bytes | None] = set()
        self._fruitful = False
        self._seen_up_to = -1.0

    def give_up(self) -> None:
        self.off, self.awake, self.outlooks = True, False, []

    # What the real run reports

    def wanted(self, level: Level) -> bool:
        """Whether to read at this tick."""
        self.outlooks = []
        if not self.awake and not self.off:
            self.awake = any(step.name not in self.record.calls for step in level.steps.values())
        return self.awake and not (self._idle and self._idle[0] is level and level.loop.step < self._idle[1])

    def arrived(self, made: Made, *, expected: bool) -> bool:
        """Note a real call, and say whether to read on from it."""
        request, step = made.request, made.step
        self.busy |= request is not step.whole
        self._idle = None
        repeated = request.spoilt_by and made.request.key in self._keys
        self._keys.add(request.key if request.spoilt_by else None)
        self._fruitful |= not made.own
        self.dependencies.made.append(made)
        if not self.awake and not self.off and (repeated or len(step.made) > self.record.calls[step.name]):
            self.awake = True
        return self.awake and not expected

    def finished(self, step: Step, effect: Effect) -> None:
        self.busy |= effect == Effect.WORLD and step.verdict is not None
        self.busy |= step.verdict is None and step.span is not None
        self.calls[step.name] = max(self.calls.get(step.name, 0), len(step.made))
        if step.verdict and not step.failed:
            history.of(self.settings).record(step)
        self.dependencies.steps[step.uid] = step.span

    def waits_for(self, entry: Entry) -> bool:
        if entry.error is not None:
            for made in self.dependencies.made[-256:]:
                if made.entry is entry:
                    made.step.verdict = None  # until it is read again, down its error path
            return self.awake
        if not entry.ended:
            return self.awake and self.settings.early_tools and self.settings.mode == "on"
        return self.awake and (
            not self.outlooks or any(o.waits_for(entry) or o.unstarted() for o in self.outlooks)
        )

    def answered(self, entry: Entry) -> None:
        if not entry.ended:
            self._guarded(self._preview)
        elif entry.error is not None or not self.outlooks or any(o.waits_for(entry) for o in self.outlooks):
            self._guarded(self._read, entry)
        else:
            self._guarded(self._start_more)

    def look(self, cause: Step | Made) -> None:
        self._guarded(self._read, cause)
        self.looked_ms = self.run.recorder.now()

    # Reading

    def _guarded(self, work: Any, *args: Any) -> None:
        with self.lock:
            began, arrivals = time.thread_time(), self.run.table.arrivals
            try:
                if self.awake and self.run.root.running:
                    work(*args)
            except Exception as error:
                if arrivals == self.run.table.arrivals:  # else it read what the real run was changing
                    self.run.fault(error)
            self._spent_s += time.thread_time() - began
            self.run.recorder.trace.scout_ms = self._spent_s * 1000
            if self.awake and self._allowance() <= 0:
                self.give_up()
                fix = "stepwise.wrap(graph, scout_budget_ms=1000)"
                self.run.recorder.decide(
                    Decision("budget", False, "", "the scout used up its CPU time", None, fix)
                )

    def _allowance(self) -> float:
        return (self.settings.scout_budget_ms + SHARE_OF_RUN * self.run.recorder.now()) / 1000 - self._spent_s

    def _read(self, cause: Any) -> None:
        if (
            isinstance(cause, Entry)
            and cause.error is None
            and cause.work.end_ms < self._seen_up_to
            and self.outlooks
        ):
            return self._start_more()  # answers that arrive together need one reading
        table, deadline = self.run.table, time.thread_time() + self._allowance()
        for _ in range(TRIES):
            arrivals, ended, began = table.arrivals, set(table.flying), self.run.recorder.now()
            self.outlooks = []
            outlooks = [self.foresights[0].read(deadline)]
            self.dependencies.note(outlooks[0], cause)
            if not self.launcher.launch(outlooks[0], arrivals) or not self.run.root.running:
                continue
            if outlooks[0].doubtful and (self.settings.mode == "observe" or self.launcher.may_guess()):
                outlooks.append(self.foresights[1].read(deadline))
                self.dependencies.note(outlooks[1], cause)
                self.launcher.launch(outlooks[1], arrivals)
            self.outlooks, self._seen_up_to = (
                outlooks,
                min([began, *(e.work.end_ms for e in ended if e.ended)]),
            )
            self._fruitful |= any(outlook.promising for outlook in outlooks)
            quiet = not outlooks[0].calls and not table.entries and len(self.run.root.steps) == 1
            self._idle = (self.run.root, outlooks[0].reached) if quiet else None
            break
        return None

    def _start_more(self) -> None:
        """Room has come free."""
        if self.outlooks:
            self.launcher.launch(self.outlooks[0], None)

    def _preview(self) -> None:
        """A stream has completed a tool call, so that tool's reads can start."""
        arrivals = self.run.table.arrivals
        outlook = Foresight(self.run, previewing=True).read(time.thread_time() + self._allowance())
        self.launcher.launch(outlook, arrivals)

    def close(self) -> None:
        if self.settings.mode == "off":
            return
        self.dependencies.close()
        self.launcher.close()
        history.of(self.settings).save()
        self.record.note(
            self.calls,
            fruitful=self._fruitful or (self.settings.mode == "observe" and len(self.dependencies.made) > 1),
        )
