"""Where a run stands, for a durable job that would stop it now and resume it from its checkpoint.

LangGraph resumes a step from its top. So a run may stop only when all its running steps wait for a model, and
nothing that they have done so far would do harm a second time. The run is moving while this looks at it, so the
answer holds only if no call came or went meanwhile.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from langgraph._internal._constants import CONF, CONFIG_KEY_CHECKPOINT_NS
from langgraph.pregel import Pregel

from stepwise.calls.context import Here
from stepwise.calls.table import Entry
from stepwise.graph.level import Level
from stepwise.graph.run import Run
from stepwise.graph.step import Step
from stepwise.scout.source import tree_of


def lineage(here: Here) -> list[Step]:
    """The step that asked for a call, then those that it runs inside. Empty for an early call not yet asked for."""
    step: Any = here.early.asker if here.early else here.step
    found = []
    while step:
        found.append(step)
        step = step.caller or step.level.parent
    return found


def namespace(step: Step) -> str:
    """That of the checkpoint which follows the step."""
    return str(step.level.loop.config[CONF].get(CONFIG_KEY_CHECKPOINT_NS, ""))


def at_rest(run: Run, waiting: Collection[Here]) -> bool:
    """Whether every running step waits for one of these calls, and no other answer is on its way."""
    entries, steps = {here.within for here in waiting}, {step for here in waiting for step in lineage(here)}
    with run.table.lock:
        flying = [entry for entry in run.table.flying if not entry.request.transparent]
    return entries.issuperset(flying) and all(step in steps for step in _steps(run.root) if not step.finished)


def gathering(run: Run) -> bool:
    """Whether more calls are about to come, from the scout or from a step's other threads and tasks."""
    found = (found for step in _steps(run.root) if not step.finished for found in step.verdict or ())
    calls = (call for each in found for call in each.calls if call.concurrent and call.certain and call.request.key)
    return not run.scouting.idle or any(not (call.made or call.entry) for call in calls)


def why_not_again(run: Run, kept: Collection[Entry | None]) -> tuple[str, str] | None:
    """A running step that must not start again, and the reason. The answers in `kept` would be replayed."""
    for step in _steps(run.root):
        if step.failed:
            return step.name, "it ended in an error or an interrupt, which no checkpoint holds"
        if step.finished or (isinstance(step.bound, Pregel) and step.bound.checkpointer is not False):
            continue  # a subgraph resumes from a checkpoint of its own
        if not run.scouting.thorough:
            return step.name, "its graph had not used batches lately, so its steps were not read in full"
        if step.effects or any(child.effects for child in step.children):
            return step.name, "it may have had a side effect before its model call"
        if step.varies:
            return step.name, "its prompt holds a time or a random value, so it would ask something else"
        if any(made.request.kind == "model" and made.entry not in kept for made in step.made):
            return step.name, "it has had a model's answer outside a batch"
        if step.made and _catches_everything(step):
            return step.name, "it has a bare `except` or a `finally`, which parking would run"
    return None


def _steps(level: Level) -> Iterator[Step]:
    for step in list(level.steps.values()):
        yield step
        for child in list(step.children):
            if child.outcome is None:
                yield from _steps(child)


def _catches_everything(step: Step) -> bool:
    places = (place for made in step.made if not made.entry.ended for place in made.stack)
    return any(first <= line <= last for file, line in places for first, last in _guarded_lines(file))


@lru_cache(maxsize=256)
def _guarded_lines(file: str) -> list[tuple[int, int]]:
    """The `try` bodies that run code of their own for a `BaseException`."""
    if not (tree := tree_of("".join(linecache.getlines(file)))):
        return []
    tries = (node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.TryStar))
    return [(node.lineno, node.end_lineno or 0) for node in tries if node.finalbody or any(map(_wide, node.handlers))]


def _wide(handler: ast.ExceptHandler) -> bool:
    return not handler.type or any(name in ast.unparse(handler.type) for name in ("BaseException", "CancelledError"))
