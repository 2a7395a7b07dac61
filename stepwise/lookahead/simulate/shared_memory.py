"""What steps share in memory, beyond the values of the state.

A cached evaluation must bring back what the step did to the heap, and is valid only for the objects that it was made
on. Steps of one superstep run in no fixed order, so what one of them stores is unknown to the others.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stepwise.lookahead.simulate import memo
from stepwise.lookahead.simulate.cache import Evaluation
from stepwise.lookahead.simulate.edges import HeapUse, Output
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.scout import aliases
from stepwise.scout.footprints import Change, Footprint, overlaps
from stepwise.scout.futures import ending_tasks, racing_with
from stepwise.scout.heap import Escape, Heap
from stepwise.scout.kinds import CONTAINERS, SCALARS
from stepwise.scout.reach import TooMany, reachable, records_of
from stepwise.scout.values import Raised
from stepwise.trace.decisions import scout as reasons


def evaluate(
    r: RunEvaluator,
    key: Hashable,
    given: dict[str, Any],
    mapper: Any,
    run: Callable[[Any], Any],
    digest: Callable[[Any], Output],
) -> Evaluation:
    """`memo.evaluate`, with what the step or router did to the heap."""
    heap, first, memory = r.heap, len(r.heap.escaped), None

    def whole(state: Any) -> Any:
        with ending_tasks(r):
            return run(state)

    def noted(result: Any) -> Output:
        nonlocal memory
        output, memory = digest(result), HeapUse(footprint)
        return output._replace(memory=memory, escaped=take_escapes(heap, first))

    _forget_if_on_other_objects(r, key, given)
    with heap.tracking() as footprint:
        evaluation = memo.evaluate(r, key, given, mapper, whole, noted)
        if isinstance(output := evaluation.result, Raised):
            return evaluation
        if output.memory is memory:
            memory.escaped = [*(Escape(*escape) for escape in output.escaped), *heap.escaped[first:]]
            memory.borrowed = _borrowed(heap, evaluation)
        else:
            footprint.include(output.memory.footprint, heap.born)
    heap.escaped[first:] = output.memory.escaped
    # A value that the step hands back as it is must be the one that the state has now.
    now = {id(old): given[name] for name, old in evaluation.values.items() if name in given and old is not given[name]}
    writes = tuple(
        (name, value if type(value) in SCALARS else now.get(id(value), value)) for name, value in output.writes
    )
    return dataclasses.replace(evaluation, result=output._replace(writes=writes)) if now else evaluation


def take_escapes(heap: Heap, first: int) -> tuple[Any, ...]:
    """The escapes from this one on, in a form that `Settle` goes through."""
    objects: dict[Any, dict[int, Any]] = {}
    for needs, escaped in heap.escaped[first:]:
        objects.setdefault(needs, {}).update({id(one): one for one in escaped})
    del heap.escaped[first:]
    return tuple((needs, heap.new(list(found.values()))) for needs, found in objects.items())


def _places(heap: Heap, values: Any) -> set[int]:
    """The ids of the containers in some values. Raises `TooMany`."""
    found = reachable(heap, values)
    holders = [one for one in found if type(one) not in CONTAINERS]
    return set(map(id, found)).difference(map(id, holders)) | {id(r) for one in holders for r in records_of(heap, one)}


def _borrowed(heap: Heap, evaluation: Evaluation) -> set[int]:
    """The containers of the step's input that it stores into, or hands on inside something else."""
    inputs = {id(value) for value in evaluation.values.values()}
    kept = [value for _, value in evaluation.result.writes if id(value) not in inputs]
    kept += [argument for _, argument in evaluation.result.route.sends]
    kept += [content for _, content in evaluation.stores]
    with suppress(TooMany):
        used = _places(heap, kept) | {id(container) for container, _ in evaluation.stores}
        used -= evaluation.made
        return used and used & _places(heap, evaluation.values.values())
    return inputs


def _forget_if_on_other_objects(r: RunEvaluator, key: Hashable, given: dict[str, Any]) -> None:
    """Drop a cached evaluation that holds objects of an earlier input. Later code may change them."""
    for cached in (r.cache.common, r.cache.own):
        evaluation = cached.get(key)
        if evaluation and not isinstance(evaluation.result, Raised) and (borrowed := evaluation.result.memory.borrowed):
            if all(given.get(name) is value for name, value in evaluation.values.items() if type(value) not in SCALARS):
                continue
            with suppress(TooMany):
                if borrowed <= _places(r.heap, given.values()):
                    continue
            del cached[key]


def side_by_side(r: RunEvaluator, count: int, evaluate_all: Callable[[Callable[[int], Any]], None]) -> None:
    """Evaluate the steps of a superstep. `evaluate_all(around)` evaluates each inside `around(its index)`."""
    heap = r.heap
    footprints: list[Footprint] = []
    saved, start, racing = r.save(), heap.snapshot(), heap.racing
    rivals: list[list[Change]] = [[] for _ in range(count)]

    @contextmanager
    def around(index: int) -> Iterator[None]:
        if rivals[index]:  # which no cached evaluation has seen
            heap.racing, r.position.stored = racing_with(heap, racing, rivals[index]), object()
        try:
            with heap.tracking() as footprint:
                footprints.append(footprint)
                yield
        finally:
            heap.racing = racing

    evaluate_all(around)
    if count < 2 or not any(footprint.writes for footprint in footprints):
        return
    changes = [aliases.changes_of(r, footprint, detached=True) for footprint in footprints]
    rivals = _rivals(changes, [footprint.reads for footprint in footprints])
    contested = _rivals(changes, [footprint.writes for footprint in footprints])
    if any(rivals):
        r.rewind(saved)
        heap.restore(start)
        evaluate_all(around)
        if any(
            again.writes.keys() - once.writes.keys()
            for once, again in zip(footprints, footprints[count:], strict=False)
        ):
            r.results.obstacles.append(r.block(reasons.STEPS_RACE))
    aliases.forget(r, list({id(change): change for found in contested for change in found}.values()))


def _rivals(changes: list[list[Change]], places: list[Any]) -> list[list[Change]]:
    """For each step, the other steps' changes to these places of its own. Two stand for any number at one key."""
    by_container: dict[int, dict[Any, list[tuple[int, Change]]]] = {}
    for index, found in enumerate(changes):
        for change in found:
            by_container.setdefault(id(change.container), {}).setdefault(change.key, []).append((index, change))
    return [
        [
            change
            for at, key in own
            if at in by_container
            for other in by_container[at]
            if overlaps(key, (other,))
            for change in [change for owner, change in by_container[at][other][:3] if owner != index][:2]
        ]
        for index, own in enumerate(places)
    ]
