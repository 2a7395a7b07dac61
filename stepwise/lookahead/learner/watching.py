"""The learner in one run: it logs the real requests, and hands them the answers of the early ones.

a model request   `attempt` passes it to `send`, beneath whichever class or SDK made it
a known read      goes through the call table like any other, and is heard of in `call_began`
"""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, cast

from langgraph.constants import START

from stepwise.calls.context import CallContext, current
from stepwise.calls.spec import CallSpec, Effect
from stepwise.calls.table import Entry
from stepwise.libraries.http.client import HttpLibrary, Reply, WireRequest
from stepwise.libraries.http.wire import HttpRead
from stepwise.lookahead.launcher import Launcher
from stepwise.lookahead.learner import barriers, call_sites, review
from stepwise.lookahead.learner.barriers import Passage, Stage, StepFacts
from stepwise.lookahead.learner.call_sites import CallSite
from stepwise.lookahead.learner.documents import Snapshots
from stepwise.lookahead.learner.exchanges import LearntModelCall, LearntRead, WatchedRequest, body_of, copy_body
from stepwise.lookahead.learner.forecast import Forecast, code_of, learns
from stepwise.lookahead.learner.memory import RUNS_TO_AGREE, code_facts
from stepwise.lookahead.learner.run_log import RunLog, StepLog
from stepwise.lookahead.learner.sources import Source
from stepwise.lookahead.proposals import Predictor
from stepwise.lookahead.record import GraphRecord
from stepwise.run.compat import CONF
from stepwise.run.state import ActualCall, Expectation, Invocation, Step
from stepwise.runtime.sync_async import BlockingIO
from stepwise.scout.findings import StepAnalysis
from stepwise.trace.model import Kind

RUNS_TO_ANALYSE = 16  # for which the scout is kept from resting, if it has not got through a step yet
MAX_STEPS = 128  # of a run, that are watched
MAX_REQUESTS = 512
MAX_VALUES = 3000  # that are copied of a run's state


class Learner(Predictor):
    """Any of the run's threads may call it. `_lock` guards its fields, and is taken before the table's."""

    def __init__(self, launcher: Launcher, record: GraphRecord) -> None:
        self.run = run = launcher.run
        self.log, self.code = RunLog(), code_facts(record)
        root = run.root  # handlers decide whether a model streams, and so which requests it sends
        partition: Any = self.code, root.scope.tenant, run.loop is None, tuple(type(each) for each in root.handlers)
        self.forecast = Forecast(self.log, self.code, partition, launcher)
        self._lock = threading.RLock()
        self._tightened = False  # a step has entered a tighter scope, which the calls to come may be under too
        self._snapshots = Snapshots(MAX_VALUES)
        self._running: dict[Invocation, list[StepLog]] = {}
        self._calls: dict[Entry, tuple[ActualCall, int]] = {}  # the real run's model calls, each with its stack
        self._scouted: set[ActualCall] = set()  # those that the scout predicted
        self._unasked: dict[Entry, WatchedRequest] = {}  # the requests of the scout's early model calls
        self._reads: dict[Entry, list[WatchedRequest]] = {}  # real reads that wait for these entries
        self._last: dict[int, WatchedRequest] = {}  # by span, so that a client's retry is not taken for another request
        # Where the scout has read every step so far, there is nothing to watch until it meets one that it cannot.
        needless = record.runs > RUNS_TO_AGREE and not any(each.unreadable for each in list(self.code.steps.values()))
        self._requests, self._closed = 0, self.code.full or needless or review.rests(partition)
        self._is_new = record.runs <= RUNS_TO_ANALYSE
        run.watcher = None if self._closed else self

    # The run's events

    def superstep_began(self, invocation: Invocation) -> None:
        with self._lock:
            steps = [step for step in invocation.steps.values() if step.name != START]
            self._running[invocation] = []
            if steps and all([self._log_of(step) for step in steps]):  # noqa: C419 - each must be logged
                self.log.supersteps.append((invocation.path, frozenset(step.uid for step in steps)))
                self._advance(invocation)

    def analysed(self, step: Step, found: list[StepAnalysis], *, complete: bool) -> None:
        if barriers.could_veto(step.invocation.handlers, step.settings):
            return  # nothing goes early in this run, and its handlers are no fact about the code
        if (facts := self._facts_of(step)).provisional and complete:
            facts = self.code.steps[step.invocation.signature, step.name] = StepFacts()
        facts.note(found, complete=complete)
        if facts.unreadable and facts.least is not Passage.CLOSED and learns(step.settings, step.name):
            conditions = facts.decided_by_input(Stage.AMONG)  # the scout must not rest, if it is to check these
            self.forecast.launcher.promising |= bool(conditions) and all(len(each) == 1 for each in conditions)
        with self._lock:
            if complete and step.uid not in self.forecast.analysed:
                self.forecast.analysed.add(step.uid)
                self._advance(step.invocation)

    def foresaw(self, graph: str, step: str, found: list[StepAnalysis]) -> None:
        if (graph, step) not in self.code.steps and (facts := barriers.provisional_facts(found)):
            self.code.steps.setdefault((graph, step), facts)

    def expect(self, call: ActualCall, expected: Expectation) -> Expectation:
        if expected.predicted:
            self._scouted.add(call)
        elif self.run.table.early and (log := self.log.steps.get(call.step.uid)) and (here := current.get()):
            waiting = any(
                isinstance(each.request.adapter, LearntRead) and not each.takers for each in self.run.table.early
            )
            if waiting and call_sites.enclosing_call(sys._getframe(), here) is log.enclosing:
                return expected._replace(effects=Effect.NONE)
        return expected

    def call_began(self, call: ActualCall, context: CallContext) -> None:
        adapter, entry = call.request.adapter, call.entry
        if self._closed or not (isinstance(adapter, HttpRead) or call.request.kind in ("model", "embedding")):
            return
        stack = call_sites.stack_of(sys._getframe(), context)
        with self._lock:
            self._calls[entry] = call, stack
            if not isinstance(adapter, HttpRead):
                exchange = self._unasked.pop(entry, None)
            elif call.retaken:
                exchange = self._last.get(call.span.id)
            else:
                exchange = WatchedRequest.of(
                    context, adapter.client, adapter.wire, is_read=True, is_async=call.request.is_async
                )
            if exchange and exchange.kind == "read":
                self._reads.setdefault(entry, []).append(exchange)
                if entry.ended:
                    self._note_reply(entry)
            if exchange and exchange.site is None and self._place(exchange, context, call, stack):
                self._advance(call.step.invocation)

    def call_answered(self, entry: Entry) -> None:
        if entry.ended and (entry in self._reads or isinstance(entry.request.adapter, LearntRead | LearntModelCall)):
            with self._lock:
                self._note_reply(entry)
                self._advance()

    def step_ended(self, step: Step) -> None:
        log = self.log.steps.get(step.uid) if self._is_new else None
        if log and log.exchanges and (step.invocation.signature, step.name) not in self.code.steps:
            self.forecast.launcher.promising = True

    def close(self, *, finished: bool) -> None:
        with self._lock:
            closed, self._closed, self.run.watcher = self._closed, True, None
            review.judge(self.forecast, finished=finished and not closed)
            if finished and not (closed or self.run.faults):
                review.learn(self.forecast)
            self.log.steps, self._running, self._calls, self._scouted = {}, {}, {}, set()

    # What the taps report

    def wrote(self, here: CallContext) -> None:
        """A side effect has begun. Only a guess may pass one."""
        with self._lock:
            if isinstance(here.step, Step) and not here.ignore_effects and (log := self._log_of(here.step.owner)):
                log.effects.append(here.span if here.span is not here.step.span else None)
                log.barriers += not here.step.settings.speculate

    async def send(
        self,
        io: BlockingIO,
        here: CallContext,
        client: HttpLibrary,
        wire: WireRequest,
        send: Callable[[], Coroutine[Any, Any, Any]],
    ) -> Any:
        """Take the place of `send` for any request of the run, and give the library's response."""
        adapter = here.within and here.within.request.adapter
        if isinstance(adapter, HttpRead | LearntModelCall):
            return await send()
        exchange = self._counted(partial(self._arrive, io, here, client, wire))
        if exchange is None:
            return await send()
        try:
            response = await self._early_response(io, here, exchange) if exchange.entry else None
            response = await send() if response is None else response
            return await self._watch_reply(io, exchange, response)
        except BaseException as error:
            exchange.answered(self.run.recorder.now(), None, failed=isinstance(error, Exception))
            raise

    def _counted(self, work: Callable[[], Any]) -> Any:
        """Work of ours that `Predictors` does not see: its CPU time is counted, and a fault in it fails no request."""
        began = time.thread_time()
        try:
            with self._lock:
                return work()
        except Exception as fault:
            self.run.fault(fault)
            return None
        finally:
            self.spent_s += time.thread_time() - began

    def _arrive(
        self, io: BlockingIO, here: CallContext, client: HttpLibrary, wire: WireRequest
    ) -> WatchedRequest | None:
        on_another_loop = io.is_async and asyncio.get_running_loop() is not self.run.loop
        exchange = (
            None if on_another_loop else WatchedRequest.of(here, client, wire, is_read=False, is_async=io.is_async)
        )
        if exchange is None:
            if not (here.repeatable or here.read_only):
                self.wrote(here)
            return None
        span, outer = here.meter if here.early else here.span, here.within
        earlier = self._last.get(span.id) if span and not here.early else None
        if earlier and earlier.failed and earlier.key == exchange.key:
            earlier.entry = None
            return earlier
        exchange.copy_sender(self.log.lenders.values())
        self._take(exchange, here)
        call, stack = self._calls.get(outer, (None, 0)) if outer else (None, 0)
        if outer and outer.early and call is None:
            self._unasked[outer] = exchange
        elif call or isinstance(here.step, Step):
            stack = stack if call else call_sites.stack_of(sys._getframe(), here)
            if step := self._place(exchange, here, call, stack):
                self._advance(step.invocation)
        return exchange

    def _take(self, exchange: WatchedRequest, here: CallContext) -> None:
        table = self.run.table
        if exchange.key in table.entries:
            with table.lock:
                request = CallSpec(cast(Kind, exchange.kind), "", key=exchange.key, is_async=exchange.is_async)
                request.made_in(here.scope)
                found = table.find(request)
                # An open stream dies with the client that it was borrowed from.
                if found and not (exchange.streamed and _pool_of(found) is not exchange.client.pool):
                    exchange.entry = table.take(request, self.run.recorder.now(), found)[0]

    async def _early_response(self, io: BlockingIO, here: CallContext, exchange: WatchedRequest) -> Any:
        """The response of the early call for this request, or None if that is of no use."""
        entry, asked_ms = exchange.entry, self.run.recorder.now()
        assert entry
        try:
            await io.wait(entry.done)
        except BaseException:
            entry.cancel()
            raise
        # Another client's error may only mean that it was closed.
        if not entry.usable or (entry.error and _pool_of(entry) is not exchange.client.pool):
            exchange.entry = None
            return None
        self.saved_s += max(0.0, min(entry.work.end_ms, asked_ms) - entry.work.start_ms) / 1000
        if here.within:
            here.within.answered_early = True
        if meter := here.meter or here.span:
            meter.served = entry.work.served
        if entry.error:
            raise entry.error
        return exchange.client.rebuild(entry.value) if type(entry.value) is Reply else entry.value

    async def _watch_reply(self, io: BlockingIO, exchange: WatchedRequest, response: Any) -> Any:
        client = exchange.client

        def answered(body: Callable[[], bytes] | None, *, failed: bool = False) -> None:
            exchange.answered(self.run.recorder.now(), body, failed=failed)
            if self.forecast.templates:
                self._counted(self._advance)

        if client.status(response) >= 300:
            answered(None, failed=True)
        elif exchange.entry and type(exchange.entry.value) is Reply:
            answered(body_of(client, exchange.entry.value))
        elif exchange.streamed or "json" not in (client.header(response, "content-type") or ""):
            if not copy_body(client, response, answered):
                answered(None)
        else:
            reply = await client.buffer(io, response)
            answered(body_of(client, reply))
            return client.rebuild(reply) if type(reply) is Reply else reply
        return response

    # The log. The caller holds `_lock`

    def _facts_of(self, step: Step) -> StepFacts:
        return self.code.steps.setdefault((step.invocation.signature, step.name), StepFacts())

    def _log_of(self, step: Step) -> StepLog | None:
        """A step's log, which begins with a copy of its input."""
        if (log := self.log.steps.get(step.uid)) or self._closed:
            return log
        if len(self.log.steps) >= MAX_STEPS:
            self._closed = True
            return None
        if not self.log.inputs:
            config = self.run.root.loop.config.get(CONF, {})
            context = getattr(config.get("__pregel_runtime"), "context", None)
            self.log.add_input(Source("config"), self._snapshots.of({"configurable": config, "context": context}))
        self.log.add_input(Source("input", step.uid), self._snapshots.of(step.task.input))
        log = self.log.steps[step.uid] = StepLog(step)
        self._running.setdefault(step.invocation, []).append(log)
        if not step.invocation.nodes:  # another framework's agent, of which the scout reads nothing
            facts = self._facts_of(step)
            facts.unreadable = facts.seen_whole = True
            facts.least = max(facts.least, Passage.CLOSED if getattr(step, "hook", None) else Passage.OPEN)
        return log

    def _place(self, exchange: WatchedRequest, here: CallContext, call: ActualCall | None, stack: int) -> Step | None:
        """Log a request that the real run has made, and give its step."""
        step = call.step if call else here.step.owner if isinstance(here.step, Step) else None
        self._tightened |= here.scope.restrictions != here.step.scope.restrictions
        self._requests += 1
        self._closed |= self._requests > MAX_REQUESTS
        if step is None or self._closed or not (log := self._log_of(step)):
            return None
        exchange.span, exchange.asked_ms = call.span if call else here.span, self.run.recorder.now()
        if exchange.ended_ms is not None:
            exchange.ended_ms = exchange.asked_ms
        if exchange.span:
            self._last[exchange.span.id] = exchange
        if exchange.kind == "read" or log.enclosing:
            enclosing = call_sites.enclosing_call(sys._getframe(), here)
            log.enclosure += enclosing is not log.enclosing
            log.enclosing, exchange.enclosure = enclosing, log.enclosure
        origin = f"{exchange.wire.method} {exchange.origin.rpartition('@')[2]}"
        site = CallSite(step.uid, stack, log.stretch, exchange.kind, origin, exchange.streamed)
        code = code_of(step.invocation, site)
        if code not in self.code.excluded and self._is_not_ours(exchange, here, call, first=site not in log.sites):
            self.code.excluded.add(code)
        self.log.add_request(log, site, exchange)
        if code not in self.code.excluded:
            self.forecast.check(site, len(log.sites[site]) - 1, exchange)
        return step

    def _is_not_ours(
        self, exchange: WatchedRequest, here: CallContext, call: ActualCall | None, *, first: bool
    ) -> bool:
        """Whether the scout predicts this call, or something stands before it that an early request would go round."""
        if call in self._scouted or here.scope is not here.step.scope:
            return True
        return first and (
            exchange.client.has_hooks() or bool(call and barriers.stands_before(call.request, call.step.invocation))
        )

    def _note_reply(self, entry: Entry) -> None:
        adapter, waiting = entry.request.adapter, self._reads.pop(entry, [])
        assert isinstance(adapter, HttpRead | LearntModelCall)
        waiting += [each.exchange for each in self.forecast.proposed.values() if each.exchange.entry is entry]
        failed = entry.error is not None or (type(entry.value) is Reply and entry.value.status >= 300)
        for exchange in waiting:
            if exchange.site or not exchange.streamed:  # nobody has read an early stream yet
                exchange.answered(self.run.recorder.now(), body_of(adapter.client, entry.value), failed=failed)

    def _advance(self, only: Invocation | None = None) -> None:
        stopped = self._closed or self._tightened or self.run.faults or self.run.table.closed
        if stopped or any(each.failed for each in self._last.values()):
            return
        for invocation in [only] if only else list(self._running):
            if invocation.outcome is None and (running := self._running.get(invocation)):
                self.forecast.advance(invocation, running)


def _pool_of(entry: Entry) -> Hashable:
    assert isinstance(entry.request.adapter, LearntModelCall)
    return entry.request.adapter.client.pool
