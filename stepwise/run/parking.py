"""Where a run stands, for a durable job that would stop it now and resume it from its checkpoint.

LangGraph resumes a step from its top. So a run may stop only when all its running steps wait for a model, and
nothing that they have done so far would do harm a second time. The run is moving while this looks at it, so the
answer holds only if no call came or went meanwhile. Likewise, a job that raises is tried again only if its steps have
not acted.
"""

from __future__ import annotations

import traceback
from collections.abc import Collection, Iterator
from typing import Any

from langgraph.pregel import Pregel

from stepwise.calls.context import CallContext
from stepwise.calls.spec import Effect
from stepwise.calls.table import Entry
from stepwise.run import cleanups
from stepwise.run.compat import CONF, CONFIG_KEY_CHECKPOINT_NS
from stepwise.run.state import Invocation, Run, Step
from stepwise.scout.source import is_framework


def lineage(context: CallContext) -> list[Step]:
    """The step that asked for a call, then those that it runs inside. Empty for an early call not yet asked for."""
    step: Any = context.early.asker if context.early else context.step
    found = []
    while step:
        found.append(step)
        step = step.caller or step.invocation.parent
    return found


def namespace(step: Step) -> str:
    """That of the checkpoint which follows the step."""
    return str(step.invocation.loop.config[CONF].get(CONFIG_KEY_CHECKPOINT_NS, ""))


def at_rest(run: Run, waiting: Collection[CallContext]) -> bool:
    """Whether every running step waits for one of these calls, and no other answer is on its way."""
    entries, steps = {context.within for context in waiting}, {step for context in waiting for step in lineage(context)}
    with run.table.lock:
        flying = [entry for entry in run.table.in_flight if not entry.request.transparent]
    return entries.issuperset(flying) and all(step in steps for step in steps_in(run.root) if not step.finished)


def gathering(run: Run) -> bool:
    """Whether more calls are about to come, from the scout or from a step's other threads and tasks."""
    return run.lookahead.busy


def why_not_again(run: Run, kept: Collection[Entry | None]) -> tuple[str, str] | None:
    """A running step that must not start again, and the reason. The answers in `kept` would be replayed."""
    for step in steps_in(run.root):
        if step.failed:
            return step.name, "it ended in an error or an interrupt, which no checkpoint holds"
        if step.finished or resumes_itself(step):
            continue
        if not run.resumable:
            return step.name, "its graph had made no call lately, so its steps were not read in full"
        if step.effects or any(child.effects for child in step.children):
            return step.name, "it may have had a side effect before its model call"
        if step.varies:
            return step.name, "its prompt holds a time or a random value, so it would ask something else"
        if any(made.request.kind == "model" and made.entry not in kept for made in step.calls):
            return step.name, "it has had a model's answer outside a batch"
        if step.calls and _cleans_up(step):
            return step.name, "it has a bare `except`, a `finally` or a context manager, which parking would run"
    return None


def resumes_itself(step: Step) -> bool:
    """A subgraph resumes from a checkpoint of its own, so only the steps inside it run again."""
    return isinstance(step.bound, Pregel) and step.bound.checkpointer is not False


def has_acted(step: Step) -> bool:
    """Whether a step that now waits for a model may have changed something outside this process."""
    return max([step.effects, *(child.effects for child in step.children)]) == Effect.WORLD


def may_have_acted(step: Step, error: BaseException | None = None) -> bool:
    """Whether a step that was cut short, by this error or another step's, may have written outside this process.

    `step.effects` cannot tell, since any error sets it to the worst. So this goes by the step's analysis.
    """
    if step.span is None:
        return False  # it never began
    if any(child.effects == Effect.WORLD for child in step.children):
        return True
    reads = {made.span.id for made in step.calls}
    inside = (span for span in list(step.run.recorder.trace.spans) if span.parent == step.span.id)
    writes = any(span.kind in ("http", "tool") and span.id not in reads for span in inside)
    return (
        step.lookahead.effects(step, in_all=True) == Effect.WORLD
        or writes
        or cleanups.in_a_users_with(_users_places(error))
    )


def _users_places(error: BaseException | None) -> Iterator[cleanups.Place]:
    for frame, line in traceback.walk_tb(error.__traceback__ if error else None):
        if not is_framework(frame.f_globals.get("__name__", "")):
            yield frame.f_code.co_filename, line


def steps_in(invocation: Invocation) -> Iterator[Step]:
    for step in list(invocation.steps.values()):
        yield step
        for child in list(step.children):
            if child.outcome is None:
                yield from steps_in(child)


def _cleans_up(step: Step) -> bool:
    places = [place for made in step.calls if not made.entry.ended for place in made.stack]
    return cleanups.in_a_wide_try(places) or cleanups.in_a_users_with(places)
