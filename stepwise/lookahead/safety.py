"""The one place that decides whether a proposed call may be sent before its turn.

A predictor says what the call is, which calls come before it, and what it found standing in the way. It never decides.
Whether an early answer may then be taken is decided in `calls.table`. `docs/guarantees.md` numbers the rules.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from stepwise.calls.destinations import Destination, routed
from stepwise.calls.gateway import Gateway
from stepwise.calls.table import CallTable
from stepwise.libraries import clients
from stepwise.scout.findings import Earlier, Obstacle, PredictedCall
from stepwise.settings.options import names_step
from stepwise.trace.decisions import ahead
from stepwise.trace.decisions.codes import Message
from stepwise.trace.decisions.scout import GATE

if TYPE_CHECKING:
    from stepwise.run.state import Invocation, Run, Step


def objection(call: PredictedCall, run: Run, gateway: Gateway) -> Obstacle | None:
    """Why the call may not go now, or None if it may."""
    request = call.request
    if call.held:  # rule 3: a guard, an effect or a wait comes first
        return call.held
    if call.settings.gates and _is_in_a_gate(run.root):
        return _because(call, GATE)
    if request.declined:
        return Obstacle(*request.declined[:2], call.step, call.site, request.declined[2])
    checked = call.scope.confined and request.host and request.kind != "http"
    if checked and not clients.allowed(gateway, call.scope, request.host, request.name, request.client):
        return _because(call, ahead.RESTRICTED)
    if request.kind == "http" and not _passed(call.after.get(("request", request.key), ()), unless_like=call):
        return _because(call, ahead.EQUAL_REQUEST)
    if request.has_cookies and not _passed(call.after.get(("host", request.host), ())):
        return _because(call, ahead.SESSION_COOKIES)
    lifted = call.settings.speculate or call.settings.learns(call.step)
    return None if lifted else _to_a_new_destination(call, run.table, gateway)


def _is_in_a_gate(invocation: Invocation) -> bool:
    """Whether a gate is running. It may hold a check and, behind that, the calls and subgraphs that it protects."""
    running = (step for step in list(invocation.steps.values()) if not step.finished)
    return any(
        names_step(step.settings.gates, step.name) or any(map(_is_in_a_gate, list(step.children))) for step in running
    )


def _to_a_new_destination(call: PredictedCall, table: CallTable, gateway: Gateway) -> Obstacle | None:
    """Rule 2. An earlier answer, a refusal or the caller may yet stop the run before it sends anything there."""
    request = call.request
    if request.declared:
        return None
    destinations = _destinations(call, gateway)
    if destinations is None or not table.used.issuperset(destinations):
        return _because(call, ahead.NEW_DESTINATION)
    for sort, earlier in call.after.items() if request.kind == "model" else ():
        if sort[0] == "model" and _destinations(earlier[0], gateway) != destinations and not _passed(earlier):
            return _because(call, ahead.SCREENING)
    return None


def _destinations(call: PredictedCall, gateway: Gateway) -> tuple[Destination, ...] | None:
    """A route sends each model, and perhaps each step, to a place of its own, even from a provider's own API."""
    request = call.request
    if call.is_step:
        return ()
    if not request.destinations:
        return request.destinations
    if call.settings.routes and request.kind == "model" and (endpoints := gateway.reroutes(request.name, call.scope)):
        return routed(request.destinations, endpoints)
    return tuple(each.without_model_at_a_provider() for each in request.destinations)


def _passed(calls: Iterable[PredictedCall], unless_like: PredictedCall | None = None) -> bool:
    """Whether the real run has had all these answers, and has gone on."""
    return all(_has_gone_past(call) or _merges(call, unless_like) for call in calls)


def _has_gone_past(call: PredictedCall) -> bool:
    if not (call.made and call.entry and call.entry.ended):
        return False
    step: Step = call.entry.taker
    return step.finished or (not call.concurrent and step.calls[-1].entry is not call.entry)


def _merges(one: PredictedCall, other: PredictedCall | None) -> bool:
    return other is not None and other.request.shared and one.request.position == other.request.position


def _because(call: PredictedCall, message: Message) -> Obstacle:
    return Obstacle(message.code, message.reason, call.step, call.site, message.fix)


def with_call(earlier: Earlier, call: PredictedCall) -> Earlier:
    """The calls that come before the point just after this one."""
    request = call.request
    sorts: list[tuple[str, Hashable]] = []
    if request.kind == "model":
        sorts = [("model", (request.destinations, call.scope.step_patterns))]
    elif request.kind == "http":
        sorts = [("request", request.key), ("host", request.host)]
    replaces = call.certain and not call.concurrent
    return earlier | {sort: (call,) if replaces else (*earlier.get(sort, ()), call) for sort in sorts}


def joined(sides: list[Earlier]) -> Earlier:
    """The calls that come before the end of a superstep, from those of each of its steps."""
    if len(sides) == 1:
        return sides[0]
    calls: dict[tuple[str, Hashable], dict[PredictedCall, None]] = {}
    for side in sides:
        for sort, found in side.items():
            calls.setdefault(sort, {}).update(dict.fromkeys(found))
    return {sort: tuple(found) for sort, found in calls.items()}
