"""The evaluator for one run: it matches each call that it meets with the call table and with the real run.

A running step is evaluated again from its top. Each call that the real step has already made shows that the real run
is past all that came before. At the latest call that was not predicted, the evaluator takes over the real variables.
A real call that the evaluation cannot account for holds everything after it.
"""

from __future__ import annotations

import copy
import inspect
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from typing import Any, NamedTuple, TypeVar, cast

from langchain_core.messages import AIMessage

from stepwise.calls.declared import declaration, is_read_only, is_tap
from stepwise.calls.spec import CallSpec, Effect
from stepwise.libraries import user_code
from stepwise.libraries.messages import pending_message
from stepwise.lookahead import safety
from stepwise.lookahead.core_share import Mark
from stepwise.lookahead.governor import GOVERNOR
from stepwise.lookahead.record import MAX_FUEL, SHORT_STEP, code_of
from stepwise.lookahead.simulate import branch_history
from stepwise.lookahead.simulate.cache import PassCache
from stepwise.lookahead.simulate.edges import NextSteps
from stepwise.lookahead.tracking import TrackedStep, Tracker
from stepwise.run.state import ActualCall
from stepwise.scout import calling
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.findings import Hold, Obstacle, PredictedCall, Site
from stepwise.scout.frames import are_at
from stepwise.scout.state import Position, ResultsMark, StateRecord, overriding
from stepwise.scout.values import MISSING, Awaitable, Needs, OverBudget, Raised, Unknown
from stepwise.settings import scopes
from stepwise.settings.options import Settings
from stepwise.trace.decisions import scout as reasons

T = TypeVar("T")
Surveys = MutableMapping[Any, dict[Hashable, Any]]  # by node; see `surveys`
MAX_UNSTARTED = 96
PATIENCE_IN_DOUBT = 150  # fuel; see `consider_leaving`


class Enough(OverBudget):
    """More calls are waiting than could start, so the rest can be found later."""


class LeftUntilDecided(OverBudget):
    """The rest of a step is evaluated once these answers have come. Until then none of its calls could start."""

    def __init__(self, needs: Needs) -> None:
        super().__init__(reasons.LEFT_UNTIL_DECIDED)
        self.needs = needs


class NotInTime(BaseException):
    """No cached evaluation of a running step is valid, and the real run is not going to wait for a new one."""


class Overtaken(BaseException):
    """The real run moved during a pass, so the pass is out of date."""


@dataclass(eq=False, slots=True)
class TaskState(StateRecord):
    """The LangGraph task being evaluated."""

    uid: tuple[Any, ...] = ((), "", 0, None)  # its graph's path, its step, the iteration, and its `Send`'s index
    graph: str = ""  # the signature of its graph
    superstep: int = 0  # counted through the pass
    running: TrackedStep | None = None  # the real step, if it has begun
    matched: set[Any] = field(default_factory=set)  # the real step's calls and subgraphs that are accounted for
    occurrences: Counter[Hashable] = field(default_factory=Counter)  # how many calls came by each call path
    last_step: tuple[str, Any] = ("", None)  # the name and runnable of the latest task, kept after it ends

    using = overriding(lambda: TaskState)


@dataclass(eq=False, slots=True)
class Pacing(StateRecord):
    """When a pass must give way to the real run."""

    cached_only: bool = False  # the real run will not wait for any step to be evaluated
    fuel_to_wait_for: float = math.inf  # or it waits for this much
    pause_over: threading.Event | None = None  # the real run's thread sets it once it no longer waits
    may_leave: bool = False  # the pass is there to start calls, and not to describe the whole run
    began_at: int | None = None  # `Tracker.position` at the start, if the pass runs beside the real run
    computing_since: Mark | None = None  # when such a pass last gave way


class Savepoint(NamedTuple):
    """A point in a pass, to rewind to. The heap has its own snapshots."""

    position: Position
    results: ResultsMark
    matched: frozenset[Any]


class RunEvaluator(Evaluator):
    """The evaluator of one pass over a run. The thread that holds the scheduler's pass lock owns it.

    Fields, besides `Evaluator`'s:
        tracker, table: the real run's progress and its calls, which other threads change meanwhile.
        cache: what earlier passes kept.
        previewing: this pass uses the tool calls of answers that are still streaming.
        task, pacing: see `TaskState` and `Pacing`.
        surveys: where it caches those, if not for the whole process.
    """

    surveys: Surveys | None = None

    def __init__(
        self,
        tracker: Tracker,
        cache: PassCache,
        settings: Settings,
        seconds: float,
        *,
        guessing: bool,
        previewing: bool,
    ) -> None:
        super().__init__(seconds, settings)
        self.tracker, self.table, self.cache = tracker, tracker.run.table, cache
        self.guessing, self.previewing = guessing, previewing
        self.task = TaskState()
        self.pacing = Pacing()

    def aside(self) -> Evaluator:
        twin = super().aside()
        assert isinstance(twin, RunEvaluator)
        twin.task = copy.copy(self.task)
        return twin

    def save(self) -> Savepoint:
        return Savepoint(copy.copy(self.position), self.results.mark(), frozenset(self.task.matched))

    def rewind(self, saved: Savepoint) -> None:
        """Forget what was found since `save`."""
        self.position.restore(saved.position)
        self.results.truncate(saved.results)
        self.task.matched &= saved.matched

    def site_of_step(self, bound: Any) -> Site | None:
        return self.site_of(getattr(bound, "func", None) or getattr(bound, "afunc", None))

    def remembered(self, key: Hashable, compute: Callable[[], T]) -> T:
        if self.tape:  # a plan must see all that is looked at
            return compute()
        kept, key = self.cache.remembered, (key, self.table.counts[Effect.WORLD])
        if key not in kept:
            kept[key] = compute()
        return cast(T, kept[key])

    def pause(self) -> None:
        if self.budget.fuel > self.pacing.fuel_to_wait_for or (
            self.pacing.pause_over and self.pacing.pause_over.is_set()
        ):
            raise NotInTime
        if self.tracker.stopped:
            raise Overtaken
        if self.pacing.began_at is not None:
            # The real run and the calls in flight get the GIL first, and for longer if this step is a long one.
            long = self.budget.fuel > self.budget.fuel_limit - MAX_FUEL + SHORT_STEP
            if self.pacing.computing_since:
                GOVERNOR.core_share.computed_since(self.pacing.computing_since)
            time.sleep(0.002 if long and time.perf_counter() < self.tracker.busy_until else 0)
            self.pacing.computing_since = GOVERNOR.core_share.mark()
            if self.tracker.waiting:
                raise Overtaken
        elif self.table.in_flight:  # an answer that gets in now saves evaluating the step again for it
            time.sleep(0)

    def consider_leaving(self) -> None:
        """Leave a step whose later calls all wait for pending answers, if it is long or a guessing pass will go on.

        Every side of each undecided branch is evaluated, and a loop several times, so this is where most fuel goes.
        """
        hold, mode = self.position.hold, self.mode
        if not (hold.check or hold.effect) or self.guessing or mode.muted or mode.concurrent or mode.trusted:
            return
        will_guess = self.settings.speculate and self.found.guessable
        obstacle = (None if mode.catching else hold.check) or (hold.effect if will_guess else None)
        if not (obstacle and obstacle.needs) or (self.budget.in_doubt < PATIENCE_IN_DOUBT and not will_guess):
            return
        if self.found.stores or code_of(self.task.last_step[1]) in self.tracker.record.storing:
            return  # the scout must see each store before the real step makes it
        running = self.task.running and self.task.running.step
        behind_the_real_run = running and not self.task.matched.issuperset([*running.calls, *running.children])
        if self.pacing.may_leave and not behind_the_real_run:
            raise LeftUntilDecided(obstacle.needs)

    def check_current(self) -> None:
        if self.pacing.pause_over and self.pacing.pause_over.is_set():
            raise NotInTime
        if self.pacing.began_at is not None and (self.pacing.began_at != self.tracker.position or self.tracker.waiting):
            raise Overtaken

    def likely(self, place: str) -> Any:
        if self.mode.muted:
            return MISSING
        self.found.forked = True
        likely = branch_history.of(self.settings).likely(branch_history.key_for(self.task.graph, self.task.uid, place))
        self.found.unsure |= likely is MISSING and not self.flow.doubts
        if likely is not MISSING and not self.flow.doubts:
            self.results.wants_guesses = self.found.guessable = True
        return likely if self.guessing and not self.flow.doubts else MISSING

    def routed(self, route: NextSteps, ends: dict[Any, str] | None) -> NextSteps:
        """Where a router with this path map leads. A rehearsal knows better than the evaluation."""
        return route

    def call_path(self) -> Hashable:
        return *self.location.path, self.location.site.line if self.location.site else 0

    def in_read_only_step(self) -> bool:
        name, bound = self.task.last_step
        return self.mode.trusted and (self.context.read_only or is_read_only(self.settings, bound, name))

    def declared(self, function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.mode.trusted or not (declared := declaration(self.settings, function)):
            return MISSING
        original = function.__wrapped__ if is_tap(function) else function
        is_async = inspect.iscoroutinefunction(original)

        def evaluate() -> Any:
            with (
                self.mode.using(trusted=True),
                self.using(context=self.context._replace(read_only=declared == "read_only")),
            ):
                result = calling.call(self, original, args, kwargs)
                return calling.awaited(self, result) if is_async else result

        work: Callable[[], Any] = evaluate
        # Without a tap the real run could not take the answer, so such a function is only trusted.
        if is_tap(function) or declared == "harmless":
            callee: Any = "function", getattr(original, "__name__", "function"), original
            work = partial(user_code.declared_call, self, declared, callee, original, args, kwargs, evaluate, is_async)
        return Awaitable(work) if is_async else work()

    def predict(self, request: CallSpec, needs: Needs, pending: Callable[[Needs], Any]) -> Any:
        made = None if self.mode.muted else self._match(request)
        certain, path = not self.flow.doubts, self.call_path()
        if request.is_async and self.mode.own_loop:
            request.declined = reasons.OWN_EVENT_LOOP
        self.task.occurrences[path] += certain
        held = self.position.hold.against(request, guessing=self.guessing) or (
            None if certain else self.flow.doubts[-1]
        )
        if not (held or self.guessing) and self.mode.guarded is not None and self.risks > self.mode.guarded:
            pending_before = frozenset(call.uid for call in self.found.calls if call.answer is None)
            held = self.doubt(Unknown(None, pending_before), reasons.EXCEPTION_MAY_SKIP)
            self.results.wants_guesses = self.found.guessable = True
        if self.context.rescoped or self.variables().get(scopes.current) != self.tracker.run.outer_scope:
            held = Obstacle.of(reasons.OWN_SCOPE, self.location.step, self.location.site)
        position, task = self.position, self.task
        call = PredictedCall(
            uid=(task.uid, path, task.occurrences[path] if certain else -1),
            request=request,
            step=self.location.step,
            site=self.location.site,
            needs=needs | self.doubted(),
            held=held,
            hold=position.hold,
            gap=self.found.gap,
            limits=self.mode.limits,
            concurrent=self.mode.concurrent,
            certain=certain,
            settings=self.settings,
            graph=task.graph,
            superstep=task.superstep,
            obstacles=(position.blocks, position.effects),
            variables=self.variables(),
            scope=self.context.scope,
        )
        self.found.calls.append(call)
        self.found.gap, self.position.busy = Effect.NONE, True
        if self.mode.muted:
            self.call_may_fail(frozenset())
            self.heap.new((value := pending(frozenset())).fields)  # the answer is the step's own to change
            return value
        if made:
            call.made, call.entry = True, made.entry
            self.tracker.uids.setdefault(made, call.uid)
            made.span.site = made.span.site or (call.site and str(call.site))
        call.answer = self.admit(call)
        if call.answer is None:
            self.call_may_fail(frozenset({call.uid}))
        return self._value(call, pending)

    def admit(self, call: PredictedCall) -> Any:
        """Add a call to this pass, find its entry, and return the entry's outcome if it has one."""
        request = call.request
        request.made_in(call.scope)
        if not call.made:
            stale = request.invalidated_by and (call.hold.effect or call.hold.stop or (call.hold.memory and call.held))
            usable = request.key and call.certain and not stale
            with self.table.lock:  # the real run may be taking it at this moment
                if not call.made:
                    call.entry = self.table.find(request, self.results.claimed, call.entry) if usable else None
        entry = call.entry
        call.behind = self.position.behind or (self.position.behind_beside and not call.concurrent)
        self.results.calls.append(call)
        call.after, self.position.earlier = self.position.earlier, safety.with_call(self.position.earlier, call)
        if entry:
            self.results.claimed.add(entry)
        elif request.key and not call.held:
            self.position.unstarted += 1
            if self.position.unstarted > MAX_UNSTARTED:
                raise Enough(reasons.ENOUGH_CALLS)
        ended = entry is not None and entry.ended
        self.position.untaken += ended and not call.made
        self.position.behind = call.behind or not ended or self.position.untaken > 1
        if not ended or entry is None:
            return self.cache.supposed.get(entry, entry.preview) if entry and self.previewing else None
        return entry.view or (entry.error if isinstance(entry.error, Exception) else None)

    def _value(self, call: PredictedCall, pending: Callable[[Needs], Any]) -> Any:
        answer = call.answer
        if isinstance(answer, tuple):
            return self.adopt(call.request.adapter.copy(answer[0]) if call.request.shared else answer[0])
        if isinstance(answer, Exception):
            raise Raised(answer)
        if answer is not None:
            previewed = pending_message(AIMessage, frozenset({call.uid}), tool_calls=answer, invalid_tool_calls=[])
            self.heap.new(previewed.fields)  # it is the step's own to change
            return previewed
        # The same stand-in in every pass, so that what was derived from it stays valid.
        key = call.uid, call.request.kind, call.request.name
        if (value := self.cache.pending.get(key)) is None:
            value = self.cache.pending[key] = pending(frozenset({call.uid}))
        self.heap.new(value.fields)
        self.heap.owned.discard(id(value.fields))
        return value

    def _match(self, request: CallSpec) -> ActualCall | None:
        """The real call that this one is, if the real run has got this far."""
        if self.task.running is None or (self.flow.doubts and not self.only_parked()):
            return None
        waiting = self._unmatched(self.task.running)
        following = next((made for made in waiting if not made.nested and made.request.kind == request.kind), None)
        misled = self.found.borrowed and self.position.live  # it may have another call's key, or no call's
        by_place = (misled or not request.key) and not self.mode.concurrent
        made = following if by_place and following and self._came_this_way(following) else None
        if request.key and not made:
            made = next((made for made in waiting if made.request.key == request.key), None)
        if made:
            self.task.matched.add(made)
            self.passed()
            if (checkpoint := self.task.running.checkpoint) and checkpoint.call is made and not self.mode.concurrent:
                self.task.running.resumed_from = checkpoint
                self._resume(checkpoint.pristine, checkpoint.variables)
        return made

    def _unmatched(self, running: TrackedStep) -> list[ActualCall]:
        """The real calls that this one may be. Once past the checkpoint, it is none of those before that."""
        calls, checkpoint = list(running.step.calls), running.checkpoint
        if checkpoint and checkpoint.frames and not (self.position.live or self.mode.concurrent):
            calls = list(dropwhile(lambda made: made is not checkpoint.call, calls))
        return [made for made in calls if made not in self.task.matched]

    def _came_this_way(self, made: ActualCall) -> bool:
        """Whether a real call was made at this source line, and through the same lines of the functions around it."""
        places, site = self.tracker.places.get(made, ()), self.location.site
        is_here = any(map(site.covers, places)) if site else not places
        return is_here and all(are_at(self.location.frames, place) for place in places)

    def passed(self) -> None:
        """The real run is at this point, so nothing evaluated so far in its step stands in the way."""
        for exit in set(self.flow.parked):
            self.unpark(exit)
        self.mode.guarded = None if self.mode.guarded is None else self.risks
        if not self.found.loose:
            self.position.hold = Hold()
        if not self.mode.concurrent:
            skipped = Obstacle.of(reasons.SKIPPED, self.location.step, self.location.site)
            borrowed = self.found.borrowed  # then even a call of a task that may still be running is not to be trusted
            for call in [call for call in self.found.calls if not call.made and (borrowed or not call.concurrent)]:
                call.held = call.held or skipped
                if borrowed:  # its key may be that of a call to come, whose entry it must not take
                    self.results.claimed -= {call.entry}
                    call.request.key = call.entry = None

    def _resume(self, pristine: Any, variables: Any) -> None:
        heap = self.heap
        heap.snapshot()
        heap.overlay = {at: content for at, content in heap.overlay.items() if at in heap.born}
        heap.pristine, self.context = pristine, self.context._replace(variables=variables)
        for frame in self.location.frames:
            frame.take_over()
        self.position.live = {}
