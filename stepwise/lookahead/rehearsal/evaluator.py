"""One pass of a rehearsal. Every answer is pending in it, so each call shows all that it depends on."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from langgraph.constants import END

from stepwise.calls.declared import declaration, tapped
from stepwise.lookahead.record import code_of
from stepwise.lookahead.simulate.cache import PassCache
from stepwise.lookahead.simulate.edges import NextSteps
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.lookahead.tracking import Tracker
from stepwise.scout.findings import Obstacle, PredictedCall
from stepwise.scout.heap import Snapshot
from stepwise.scout.source import node_of, returns_nothing
from stepwise.scout.values import MISSING, Needs, Unknown
from stepwise.trace.decisions import offers
from stepwise.trace.decisions.codes import Message
from stepwise.trace.model import Span
from stepwise.trace.rehearsals import Declarable


class RehearsingEvaluator(RunEvaluator):
    """It belongs to the rehearsal's thread.

    Fields, besides `RunEvaluator`'s:
        steps: the spans of the run's steps, which say where each router led.
        taken: the conditions that a guessing pass takes to be true. It takes the others to be false.
        conditions: those that it has had to guess, in order.
        functions: those that were called, by qualified name.
        calls_within: by function, the uids of the calls that it made, itself or through others.
        whole_steps: the functions that are a step's own.
        obstructing: by function, the code in it that was not understood.
        ruled_out: the functions that were seen to write, or were met behind an approval.
    """

    def __init__(
        self, tracker: Tracker, seconds: float, steps: list[Span], taken: frozenset[str], give_way: Callable[[], None]
    ) -> None:
        settings = tracker.run.settings
        super().__init__(tracker, PassCache(), settings, seconds, guessing=settings.speculate, previewing=False)
        self.steps, self.taken, self._give_way = steps, taken, give_way
        self.conditions: dict[str, None] = {}
        self.functions: dict[str, FunctionType] = {}
        self.calls_within: dict[str, set[Hashable]] = {}
        self.whole_steps: set[str] = set()
        self.obstructing: dict[str, list[Obstacle]] = {}
        self.ruled_out: set[str] = set()

    def pause(self) -> None:
        self._give_way()

    def likely(self, place: str) -> Any:
        if self.mode.muted or self.flow.doubts:
            return MISSING
        self.found.forked = self.found.guessable = self.results.wants_guesses = True
        if not self.guessing or place.startswith("router "):
            return MISSING
        self.conditions[condition := place.partition("#")[0]] = None
        return condition in self.taken

    def routed(self, route: NextSteps, ends: dict[Any, str] | None) -> NextSteps:
        """A guessing pass goes where the real run went, whatever it took the router's own conditions to be."""
        if not self.guessing or self.mode.muted or self.flow.doubts or (followers := self._followers()) is None:
            return route
        taken = tuple(name for name in followers if not ends or name in ends.values()) or (END,)
        return route if route.certain and (route.sends or set(route.names) == set(taken)) else NextSteps(taken)

    def _followers(self) -> list[str] | None:
        """The steps of the superstep after this step's, in the real run. None if that run never made this visit."""
        _, name, iteration, _ = self.task.uid
        visits = [step for step in self.steps if step.name == name]
        if type(iteration) is not int or iteration >= len(visits):
            return None
        this = visits[iteration]
        began = [(step.start_ms - step.queue_ms, step) for step in self.steps if step.parent == this.parent]
        later = [(at, step) for at, step in began if at >= this.end_ms and step is not this]
        first_end = min((step.end_ms for _, step in later), default=0.0)
        return list(dict.fromkeys(step.name for at, step in later if at < first_end))

    @contextmanager
    def _adding_up_checks(self) -> Iterator[None]:
        """A hold keeps only its first check, as a live pass runs again at each answer. Here it needs all of theirs."""
        before = self.position.hold
        self.position.hold = before._replace(check=None, caught=None)
        try:
            yield
        finally:
            now = self.position.hold
            self.position.hold = now._replace(
                check=_both(before.check, now.check), caught=_both(before.caught, now.caught)
            )

    def check(self, needs: Needs, message: Message) -> None:
        with self._adding_up_checks():
            super().check(needs, message)

    def call_may_fail(self, needs: Needs) -> None:
        with self._adding_up_checks():
            super().call_may_fail(needs)

    def converge(self, ends: list[tuple[Any, Snapshot]], doubt: Obstacle) -> Any:
        with self._adding_up_checks():
            return super().converge(ends, doubt)

    def admit(self, call: PredictedCall) -> Any:
        for frame in self.location.frames:
            if frame.users and frame.function:
                self.calls_within.setdefault(frame.function, set()).add(call.uid)
        return super().admit(call)

    def declared(self, function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if type(function) is FunctionType:
            self.functions[name] = function
            if function.__code__ is code_of(self.task.last_step[1]):
                self.whole_steps.add(name)
            elif "<locals>" not in name and declaration(self.settings, function):
                function = tapped(function)  # as `wrap` would have, under this declaration
        return super().declared(function, name, args, kwargs)

    def effect(self, message: Message) -> Unknown:
        obstacle = Obstacle.of(message, self.location.step, self.location.site)
        callers = [frame.function for frame in self.location.frames if frame.users and frame.function]
        hard = self.position.hold.hard
        if offers.is_write(obstacle) or (hard and offers.is_approval(hard)):
            self.ruled_out.update(callers)
        elif callers and message.code == "not-understood" and not self.mode.trusted:
            self.obstructing.setdefault(callers[-1], []).append(obstacle)
        return super().effect(message)

    def candidates(self, obstacles: list[Obstacle], calling: set[str]) -> list[Declarable]:
        """What could be declared. A whole step is left out if it is `calling`, since that would hide its calls."""
        found = []
        for name, met in self.obstructing.items():
            hides_calls = name in self.whole_steps and any(each.step in calling for each in met)
            if (function := self.functions.get(name)) and not ("<lambda>" in name or hides_calls):
                writes = name in self.ruled_out or offers.writes_sql(node_of(function.__code__))
                steps, site = sorted({each.step for each in met}), self.site_of(function)
                setting: Any = "harmless" if returns_nothing(function) else "read_only"
                found.append(Declarable(name, setting, steps, site and str(site), writes))
        handlers = {offers.declared_by(each.fix) for each in obstacles if each.code == "handler"}
        return found + [Declarable(name, "harmless", [], None) for name in sorted(filter(None, handlers))]

    def lines_of(self, name: str) -> set[str]:
        """The `file:line` of each line of the functions of this bare name."""
        codes = [inspect.unwrap(each).__code__ for each in self.functions.values() if each.__name__ == name]
        return {f"{code.co_filename}:{line}" for code in codes for _, _, line in code.co_lines()}


def _both(first: Obstacle | None, second: Obstacle | None) -> Obstacle | None:
    return first._replace(needs=first.needs | second.needs) if first and second else first or second
