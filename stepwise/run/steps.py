"""Running one step of the real run: its span, the context that its calls see, and its effects when it ends."""

from __future__ import annotations

import copy
import dataclasses
from operator import attrgetter
from typing import Any

from langgraph.constants import START

from stepwise.calls import spans
from stepwise.calls.context import CallContext, current
from stepwise.calls.declared import is_read_only
from stepwise.calls.spec import Effect
from stepwise.libraries import queues
from stepwise.run.state import Step
from stepwise.trace.decisions.calls import STEP_HAS_TIMEOUT

_EFFECTS = attrgetter("effects")


class Running:
    """A context manager around a step. It gives the LangGraph task to run, which is a copy if it had to be changed."""

    def __init__(self, step: Step) -> None:
        self.step = step

    def __enter__(self) -> Any:
        step, invocation = self.step, self.step.invocation
        recorder, outer = step.run.recorder, current.get()
        parent = outer.span if step.caller and outer else invocation.span
        if step.name != START or len(invocation.nodes[START].flat_writers) > 1:  # else it only copies the input
            span = step.span = recorder.open("step", step.name, parent)
            if not (step.caller or invocation.pause):
                span.queue_ms = max(0.0, span.start_ms - invocation.superstep_began_ms)
        step.begin()
        if step.has_timeout:
            step.run.task.release_early(step.name, STEP_HAS_TIMEOUT)
        if step.scope.restricted:
            queues.install()
        node = invocation.nodes.get(step.name)
        read_only = invocation.read_only or (node is not None and is_read_only(step.settings, node.bound, step.name))
        context = CallContext(step, step.span or parent, ignore_effects=invocation.ignore_effects, read_only=read_only)
        self._span_token = step.span and recorder.enter(step.span)
        self._context_token = current.set(context)
        return self._task()

    def _task(self) -> Any:
        step, task = self.step, self.step.task
        runnable = None if step.only_timed else step.lookahead.runnable_for(step)
        if runnable is None and not task.retry_policy:
            return task
        proc = copy.copy(task.proc)
        if runnable is not None:
            proc.steps = [runnable, *proc.steps[1:]]
        if task.retry_policy:
            self._count_attempts(proc)
        return dataclasses.replace(task, proc=proc)

    def _count_attempts(self, proc: Any) -> None:
        step, attempts = self.step, -1

        def counting(original: Any) -> Any:
            def attempt(*args: Any, **kwargs: Any) -> Any:
                nonlocal attempts
                attempts += 1
                if attempts and step.span:
                    step.owner.setbacks, step.owner.failed = step.owner.setbacks + 1, True
                    step.span.retries, step.span.retry_ms = attempts, step.run.recorder.now() - step.span.start_ms
                return original(*args, **kwargs)

            return attempt

        vars(proc).update({name: counting(getattr(proc, name)) for name in ("invoke", "ainvoke", "astream")})

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        current.reset(self._context_token)
        step, run = self.step, self.step.run
        if run.table.inherited:
            return
        if span := step.span:
            run.recorder.leave(self._span_token)
            span.end_ms = span.got_ms = run.recorder.now()
            if error is not None:
                span.status, span.error = spans.outcome(error)
            elif step.asked_a_model:
                run.guarded(run.notes.step, step, span)
            run.recorder.close(span)
        if step.caller:
            step.owner.setbacks += error is not None
        else:
            _end(step, failed=error is not None)


def _end(step: Step, *, failed: bool) -> None:
    run, invocation = step.run, step.invocation
    effect = Effect.WORLD if failed or step.only_timed else step.lookahead.effects(step)
    with run.table.lock:
        step.count(effect)
        invocation.effects = max(invocation.effects, step.effects, *map(_EFFECTS, step.children))
        invocation.last_effect = max(invocation.last_effect, effect)
        invocation.running -= step.task.id in invocation.steps and invocation.running > 0
        step.finished, step.failed = True, failed
        run.progress += 1
    step.lookahead.step_ended(step, effect)
