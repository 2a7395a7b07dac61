"""Getting past a route that is not decided yet, to the step that follows on every side.

            ┌─▶ tools ─┐
──▶ agent ──┤◀─────────┘     each step between is read once, on a state that is all unknown:
            └─▶ report       what it may write becomes unknown, and its obstacles count
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from langgraph.constants import END

from stepwise.graph import tasks, walking
from stepwise.graph.shapes import ANYWHERE, BRANCH, EVERY_KEY, Route
from stepwise.plan.ahead import meeting_point
from stepwise.scout.findings import Findings, Hold
from stepwise.scout.kinds import unknown_of
from stepwise.scout.values import MISSING, Raised, Unknown

if TYPE_CHECKING:
    from stepwise.graph.walking import Task, Walk

MAX_STEPS = 64


class Survey(NamedTuple):
    """What a step may do, on any state."""

    targets: frozenset[str]
    sent: frozenset[str]  # the targets that get a `Send`
    writes: frozenset[str]
    hold: Hold


_LOST = Survey(frozenset({ANYWHERE}), frozenset(), frozenset(), Hold())
_surveys: weakref.WeakKeyDictionary[Any, dict[Any, Survey]] = weakref.WeakKeyDictionary()


def cross(walk: Walk, done: list[Task], route: Route) -> Route:
    """Read what lies between an undecided route and the point where its sides meet, and give that point."""
    r, triggers = walk.r, walk.triggers
    reason, fix = "the next step is not decided yet", "stepwise.wrap(graph, speculate=True)"
    undecided = partial(walk.stop, "undecided", reason, done[0].name, route.needs, fix)
    alone = not (triggers.due or triggers.deferred or triggers.seen) and len({task.name for task in done}) == 1
    will_guess = r.wants_guesses and r.settings.speculate and not r.foresight.guessing
    if will_guess or not alone or ANYWHERE in route.names or (END in route.names and not walk.nested):
        raise undecided()
    meeting = meeting_point(_edges(walk, route.targets), route.targets, END)
    if not meeting or (meeting[0] == END and not walk.nested):
        raise undecided()
    sent = {name for name, _ in route.sends}
    for name in meeting[1]:
        walk.check_before(name)
        walk.check_after(name)
        survey = _survey(walk, name, sent=name in sent)
        if not survey.targets <= {*meeting[1], meeting[0]} or meeting[0] in sent | survey.sent:
            raise undecided()
        sent |= survey.sent
        _blur(walk, survey, route)
    r.waits.append(route.needs)
    walk.superstep, walk.exact, r.busy = walk.superstep + len(meeting[1]), False, True
    return Route((meeting[0],))


def _blur(walk: Walk, survey: Survey, route: Route) -> None:
    walk.r.hold = walk.r.hold.plus(Hold(*(o and o._replace(needs=route.needs) for o in survey.hold)))
    for key in walk.keys if EVERY_KEY in survey.writes else survey.writes:
        value = _any_value(walk, key, route.needs)
        value.absent = key not in walk.values or getattr(walk.values[key], "absent", None) is True
        walk.values = walk.values | {key: value}


def _any_value(walk: Walk, key: str, needs: Any = frozenset()) -> Unknown:
    """A declared type is only a hint, as LangGraph checks none. So only that of a container is believed."""
    typed = unknown_of(walk.keys[key].typ, needs)
    return (
        typed
        if typed.kind in (list, dict) or hasattr(typed.kind, "model_fields")
        else Unknown(None, needs, plain=typed.plain)
    )


def _edges(walk: Walk, starts: set[str]) -> dict[str, frozenset[str]]:
    """A step that fans out, or whose routes cannot be told, is taken to lead to the end."""
    edges: dict[str, frozenset[str]] = {}
    waiting = list(starts)
    while waiting:
        if (name := waiting.pop()) in edges or name == END:
            continue
        targets = _successors(walk, name) if name in walk.nodes and len(edges) < MAX_STEPS else {END}
        edges[name] = frozenset(targets if targets and targets <= {*walk.nodes, END} else {END})
        waiting += edges[name]
    return edges


def _successors(walk: Walk, name: str) -> set[str]:
    shape = walk.shape(name)
    fixed = {channel.removeprefix(BRANCH) for channel, _ in shape.signals}
    if len(fixed) + len(shape.routers) + shape.commands > 1:
        return {END}
    if not (shape.routers or shape.commands):
        return fixed
    return set(shape.ends or (shape.routers[0].spec.ends or {}).values() or _survey(walk, name, sent=False).targets)


def _survey(walk: Walk, name: str, *, sent: bool) -> Survey:
    heard_by = tuple(map(type, walk.r.context["config"]["callbacks"].handlers))
    known, key = _surveys.setdefault(walk.nodes[name], {}), (sent, walk.is_async, walk.settings.declarations, heard_by)
    if key not in known:
        with walk.r.once():
            known[key] = _read(walk, name, sent)
    return known[key]


def _read(walk: Walk, name: str, sent: bool) -> Survey:
    r, shape = walk.r, walk.shape(name)
    values = {key: _any_value(walk, key) for key in walk.keys}
    task = walking.Task(name, Unknown() if sent else MISSING)
    obstacles, start, blind = len(r.obstacles), r.heap.snapshot(), r.blind_stores
    try:
        with r.using(muted=True, hold=Hold(), busy=True, stored=None, behind=r.behind, doubts=[r.doubt(Unknown())]):
            output = tasks.read(walk, task, (walk.path, name, "any", None), values).output
            walk.write(name, values, list(output.writes), Findings())
            hold, changes_others = r.hold, r.stored is not None
    except (Raised, walking.Stop):
        return _LOST
    finally:
        del r.obstacles[obstacles:]
        r.heap.restore(start)
    targets = output.route.targets | {channel.removeprefix(BRANCH) for channel, _ in shape.signals}
    if output.to_parent or changes_others or len(shape.signals) + len(shape.routers) + shape.commands > 1:
        return _LOST
    echoes = {
        key for key, value in output.writes if value is values.get(key) and not hasattr(walk.keys[key], "operator")
    }
    writes = {EVERY_KEY} if r.blind_stores != blind else {key for key, _ in output.writes} - echoes
    return Survey(
        frozenset(targets or {END}),
        frozenset(name for name, _ in output.route.sends),
        frozenset(writes),
        hold,
    )
