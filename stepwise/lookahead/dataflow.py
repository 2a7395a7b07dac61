"""Follows the state through a finished run, to tell which calls each step's input came from.

The scout sees exactly what a call needs only while those answers are pending. For the answers that it never saw
pending, this is the evidence: the keys that a step used, the steps that wrote them, and the routers that led to it.
It does not depend on timing, and it is as coarse as a step: any of a writer's calls may be behind any of its keys.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from stepwise.lookahead.tracking import TrackedStep
from stepwise.run import state_reads
from stepwise.run.channels import BRANCH, fixed_writes, state_keys
from stepwise.run.compat import PUSH, TASKS
from stepwise.run.state import Invocation, Step
from stepwise.run.state_reads import Keys
from stepwise.scout.findings import StepAnalysis
from stepwise.scout.heap import EVERYTHING
from stepwise.trace.model import Span

NOTICEABLE_MS = 5  # a step with no call that is quicker only passes its inputs on
SpanIds = frozenset[int]
_NONE: SpanIds = frozenset()


class Dataflow:
    """Built once, by the thread that ends the run.

    Fields:
        inputs: by step, the calls and slow steps that it used or that chose it. None if what it uses is not known.
    """

    def __init__(self, steps: Iterable[TrackedStep], calls: dict[Step, list[Span]], root: Invocation) -> None:
        self._calls = calls
        self._steps: dict[Invocation, list[TrackedStep]] = {}
        for tracked in steps:
            self._steps.setdefault(tracked.step.invocation, []).append(tracked)
        self.inputs: dict[Step, SpanIds | None] = {}
        self._follow(root, _NONE)

    def _follow(self, invocation: Invocation, given: SpanIds) -> SpanIds:
        """Go through one graph's supersteps, and return what its final state came from."""
        keys = state_keys(invocation.loop.specs)
        sources = dict.fromkeys(keys, given)  # by channel, what its value came from
        number = attrgetter("step.superstep")
        for _, superstep in groupby(sorted(self._steps.get(invocation, ()), key=number), number):
            written: dict[str, SpanIds] = {}
            for tracked in superstep:
                for channel, ids in self._writes(tracked, keys, sources, given).items():
                    written[channel] = written.get(channel, _NONE) | ids
            sources |= written
        return _NONE.union(*(sources[key] for key in keys))

    def _writes(
        self, tracked: TrackedStep, keys: dict[str, object], sources: dict[str, SpanIds], given: SpanIds
    ) -> dict[str, SpanIds]:
        """Note a step's inputs, and return what each channel that it wrote now comes from."""
        step, task = tracked.step, tracked.step.task
        if (node := step.invocation.nodes.get(step.name)) is None:
            return {}
        sent, analysis = task.path[0] == PUSH, tracked.analysis or []
        chosen_by = _NONE.union(*(sources.get(channel, given) for channel in ([TASKS] if sent else task.triggers)))
        used = frozenset[str]() if sent or not step.span else _used(analysis[:1], 1, keys)
        used = state_reads.of_step(node, keys) if used is None else used
        inputs = None if used is None else chosen_by.union(*(sources[key] for key in used if key in keys))
        self.inputs[step] = inputs
        outputs = self._outputs(tracked, inputs)
        written = {}
        for key, value in task.writes:
            # A step that returns its whole state has not written the keys that it left alone.
            kept = type(task.input) is dict and task.input.get(key) is value and used is not None and key not in used
            if key in keys and not kept:
                adds = any(hasattr(keys[key], name) for name in ("operator", "reducer", "accumulate"))
                written[key] = outputs | sources[key] if adds and key not in (used or ()) else outputs
        if routers := state_reads.routers(node):
            routed = _used(analysis[1:], len(routers), keys)
            routed = state_reads.of_routers(node, keys) if routed is None else routed
            chooses = _NONE.union(*(written.get(key) or sources.get(key, _NONE) for key in routed or ()))
            chosen_by = outputs if routed is None else chooses or chosen_by
        elif any(key == TASKS or (key.startswith(BRANCH) and key not in fixed_writes(node)) for key, _ in task.writes):
            chosen_by = outputs  # it returned a `Command`
        return {channel: chosen_by for channel, _ in task.writes if channel not in keys} | written

    def _outputs(self, tracked: TrackedStep, inputs: SpanIds | None) -> SpanIds:
        step = tracked.step
        calls = frozenset(span.id for span in self._calls.get(step, ()))
        inner = [self._follow(child, inputs or _NONE) for child in step.children]
        if inputs is None:
            for child in step.children:
                self.inputs |= dict.fromkeys((each.step for each in self._steps.get(child, ())), None)
        if step.span and not (calls or inner) and (inputs is None or is_noticeable(step.span)):
            return frozenset({step.span.id})
        # Its inputs reach later steps through its calls. Listing them again would make a long run quadratic.
        return calls.union(*inner) or inputs or _NONE


def is_noticeable(step: Span) -> bool:
    return step.end_ms - step.start_ms >= NOTICEABLE_MS


def _used(analyses: list[StepAnalysis], expected: int, keys: Iterable[str]) -> Keys:
    """The keys that the scout saw used, if it evaluated that many functions to their ends."""
    reads = [found.reads for found in analyses if found.reads is not None]
    if len(reads) != expected:
        return None
    used = frozenset().union(*reads)
    return frozenset(keys) if EVERYTHING in used else used
