"""Getting past a route that is not decided yet, to the step that follows on every side.

            ┌─▶ tools ─┐
──▶ agent ──┤◀─────────┘     the region is read in doubt: its calls are held,
            └─▶ report       what it may write becomes unknown, and its obstacles count
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from langgraph.constants import END

from stepwise.graph import tasks, walking
from stepwise.graph.shapes import ANYWHERE, BRANCH, Route
from stepwise.plan.ahead import meeting_point
from stepwise.scout.findings import Findings
from stepwise.scout.heap import same
from stepwise.scout.values import MISSING, Raised, Unknown

if TYPE_CHECKING:
    from stepwise.graph.walking import Task, Walk

MAX_STEPS = 64
MAX_ROUNDS = 4
_successors: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def cross(walk: Walk, done: list[Task], route: Route) -> Route:
    """Read what lies between an undecided route and the point where its sides meet, and give that point."""
    reason, fix = "the next step is not decided yet", "stepwise.wrap(graph, speculate=True)"
    undecided = partial(walk.stop, "undecided", reason, done[0].name, route.needs, fix)
    triggers = walk.triggers
    alone = (
        not (triggers.due or triggers.deferred or triggers.seen) and len({task.name for task in done}) == 1
    )
    if not alone or ANYWHERE in route.names or (END in route.names and not walk.nested):
        raise undecided()
    edges = _edges(walk, route.targets)
    meeting = edges is not None and meeting_point(edges, route.targets, END)
    if not meeting or (meeting[0] == END and not walk.nested):
        raise undecided()
    walk.r.waits.append(route.needs)
    if not _settle(walk, route, meeting[1], meeting[0]):
        raise undecided()
    walk.superstep, walk.exact = walk.superstep + len(meeting[1]), False
    return Route((meeting[0],))


def _edges(walk: Walk, starts: set[str]) -> dict[str, frozenset[str]] | None:
    edges: dict[str, frozenset[str]] = {}
    waiting = list(starts)
    while waiting:
        if (name := waiting.pop()) in edges or name == END:
            continue
        if name not in walk.nodes or len(edges) >= MAX_STEPS:
            return None
        node = walk.nodes[name]
        edges[name] = _successors.get(node) or _successors.setdefault(node, _probe(walk, name))
        waiting += edges[name]
    return edges


def _probe(walk: Walk, name: str) -> frozenset[str]:
    """Where a step may lead, on any state. One that fans out, or cannot be told, is taken to lead to the end."""
    shape, r = walk.shape(name), walk.r
    fixed = [channel.removeprefix(BRANCH) for channel, _ in shape.signals]
    if len(fixed) + len(shape.routers) + shape.commands > 1 or not set(fixed) <= set(walk.nodes):
        return frozenset({END})
    if not (shape.routers or shape.commands):
        return frozenset(fixed or {END})
    if declared := shape.ends or tuple((shape.routers[0].spec.ends or {}).values()):
        return frozenset(declared)
    obstacles, start = len(r.obstacles), r.heap.snapshot()
    try:
        with r.using(muted=True, hold=r.hold, busy=r.busy, stored=r.stored, behind=r.behind):
            values = {key: Unknown() for key in walk.keys}
            targets = tasks.read(
                walk, walking.Task(name), (walk.path, name, "probe", None), values
            ).output.route.targets
    except (Raised, walking.Stop):
        targets = set()
    del r.obstacles[obstacles:]
    r.heap.restore(start)
    return frozenset(targets if targets and ANYWHERE not in targets else {END})


def _settle(walk: Walk, route: Route, region: list[str], meeting: str) -> bool:
    """Read the region until another round would teach nothing. False if some path may leave it another way."""
    r, why = walk.r, Unknown(None, route.needs)
    sent = dict(route.sends)
    widened, r.heap.widen = r.heap.widen, True
    try:
        for round in range(MAX_ROUNDS):
            before = walk.values
            for name in region:
                walk.check_before(name)
                walk.check_after(name)
                targets = _maybe(walk, walking.Task(name, sent.get(name, MISSING)), round, why, sent)
                if not targets <= {*region, meeting}:
                    return False
            if all(_no_vaguer(before.get(key, MISSING), value) for key, value in walk.values.items()):
                return True
    finally:
        r.heap.widen = widened
    return False


def _maybe(walk: Walk, task: Task, round: int, why: Unknown, sent: dict[str, Any]) -> set[str]:
    r, old = walk.r, walk.values
    start = r.heap.snapshot()
    try:
        with r.doubting(
            r.doubt(why)._replace(
                step=task.name, site=None, reason="whether this step runs is not decided yet"
            )
        ):
            result = tasks.read(walk, task, (walk.path, task.name, f"maybe {round}", None))
            new = walk.write(task.name, old, list(result.output.writes), Findings())
    except Raised:
        return {ANYWHERE}
    r.heap.merge([(None, start), (None, r.heap.snapshot())], why.needs)
    walk.values = {key: _widened(walk, old.get(key, MISSING), value, why) for key, value in new.items()}
    route = result.output.route
    sent.update(route.sends)
    targets = route.targets | {channel.removeprefix(BRANCH) for channel, _ in result.signals}
    return {ANYWHERE} if result.output.to_parent else targets or {END}


def _widened(walk: Walk, old: Any, new: Any, why: Unknown) -> Any:
    if old is new:
        return old
    heap = walk.r.heap
    if {value.kind if type(value) is Unknown else type(value) for value in (old, new)} == {list}:
        one, other = heap.blurred(heap.read(old), why.needs), heap.blurred(heap.read(new), why.needs)
        kinds = {part.kind if type(part) is Unknown else type(part) for part in (one.item, other.item)}
        item = Unknown(kinds.pop() if len(kinds) == 1 else None, why.needs, plain=one.plain and other.plain)
        return Unknown(list, one.needs | other.needs, plain=item.plain, item=item)
    joined = heap.join([old, new], why.needs)
    return (
        Unknown(joined.kind, joined.needs, plain=joined.plain, absent=joined.absent)
        if type(joined) is Unknown
        else joined
    )


def _no_vaguer(old: Any, new: Any) -> bool:
    if type(old) is Unknown and type(new) is Unknown:
        return (old.kind, old.plain, old.absent) == (new.kind, new.plain, new.absent)
    return same(old, new)
