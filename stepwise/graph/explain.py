"""What the scout would find in a run of a graph, without running it or sending anything."""

from __future__ import annotations

import re
import typing
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from langgraph.constants import START
from langgraph.runtime import Runtime
from pydantic import BaseModel

from stepwise.graph.agent_parts import AgentPart, agent_parts
from stepwise.graph.loading import context_of
from stepwise.graph.request_patterns import RequestPatterns
from stepwise.graph.wiring import gateway_for
from stepwise.graph.wrapper import wrap
from stepwise.libraries.runnables import Mode
from stepwise.lookahead.dependencies import decision_of, needed, why_not
from stepwise.lookahead.record import GraphRecord
from stepwise.lookahead.simulate import supersteps
from stepwise.lookahead.simulate.cache import PassCache
from stepwise.lookahead.simulate.evaluator import RunEvaluator
from stepwise.lookahead.simulate.passes import Simulator
from stepwise.lookahead.simulate.prediction import Prediction
from stepwise.lookahead.simulate.primitives import walk_from_start
from stepwise.lookahead.simulate.walk import GraphWalk, SimulatedTask, config_for_steps
from stepwise.lookahead.tracking import Tracker
from stepwise.run.annotations import Annotations
from stepwise.run.state import Run
from stepwise.scout.findings import PredictedCall
from stepwise.scout.state import StepContext
from stepwise.trace.decisions import offers
from stepwise.trace.decisions.causes import without_knock_ons
from stepwise.trace.model import Decision

MAX_CPU_S = 20
EXAMPLES: dict[Any, Any] = {int: 1, float: 1.0, bool: True, dict: {}}


class ExplainedCall(NamedTuple):
    step: str
    kind: str
    site: str | None
    wave: int  # how many calls must end, one after another, before it can start
    plain_wave: int
    early: bool  # it starts before the run reaches it
    waits: Decision | None  # why it is not in the first wave


class Explanation(NamedTuple):
    calls: list[ExplainedCall]
    calls_guessing: list[ExplainedCall]
    decisions: list[Decision]
    complete: bool
    made_up: dict[str, Any]  # the example input, where none was given
    parts: list[AgentPart]  # an agent's tools and hooks


class _ExplainingEvaluator(RunEvaluator):
    """One pass of `explain`, which also notes the patterns of undeclared requests."""

    def __init__(self, tracker: Tracker, patterns: RequestPatterns, *, guessing: bool) -> None:
        super().__init__(tracker, PassCache(), tracker.run.settings, MAX_CPU_S, guessing=guessing, previewing=False)
        self._patterns = patterns

    def undeclared_get(self, url: Any) -> None:
        self._patterns.note(self, url)


def explain(graph: Any, given: Any = None, *, config: Any = None, context: Any = None) -> Explanation:
    """Predict a run on `given`, or on an example input, both by default and with guessing."""
    graph = graph.with_config(config) if config else graph
    runtime = Runtime(context=context_of(graph, context), store=graph.store)
    marked = wrap(graph).channels
    run = Run(marked.name, marked.settings, None, gateway_for, Annotations())
    made_up: dict[str, Any] = {} if given is not None else _example(graph, ())
    patterns = RequestPatterns()
    evaluate = partial(_evaluate, run, graph, runtime, patterns)
    prediction = evaluate(partial(_follow, graph, made_up if given is None else given))
    # A key that a step cannot do without must be part of the input.
    while given is None and (missing := _missing_key(prediction, graph, made_up)):
        made_up = _example(graph, (*made_up, missing))
        prediction = evaluate(partial(_follow, graph, made_up))
    guessing = evaluate(partial(_follow, graph, made_up if given is None else given), guessing=True)
    obstacles = [obstacle for call in prediction.calls if call.behind and (obstacle := why_not(call))]
    obstacles += [obstacle for obstacle in prediction.obstacles if obstacle.code != "effect"]
    vetted = offers.vetted(dict.fromkeys(map(decision_of, obstacles)), offers.steps_ruled_out(prediction.obstacles))
    decisions = [patterns.filled_in(each) for each in without_knock_ons(vetted)]
    parts = agent_parts(graph, made_up if given is None else given, _mode(graph), evaluate)
    parts = [part._replace(cause=part.cause and patterns.filled_in(part.cause)) for part in parts]
    return Explanation(_waves(prediction), _waves(guessing), decisions, prediction.ended, made_up, parts)


def _follow(graph: Any, given: Any, r: RunEvaluator) -> None:
    if START not in graph.nodes:
        walk = GraphWalk(r, graph, graph.channels, (), "")
        walk.tasks, walk.is_async = [SimulatedTask(next(iter(graph.nodes)), given)], _mode(graph).is_async
    else:
        walk = walk_from_start(r, graph, given, _mode(graph), {}, ())
    supersteps.follow(walk)


def _evaluate(
    run: Run,
    graph: Any,
    runtime: Runtime[Any],
    patterns: RequestPatterns,
    work: Callable[[RunEvaluator], Any],
    *,
    guessing: bool = False,
) -> Prediction:
    tracker = Tracker(run, GraphRecord())
    r = _ExplainingEvaluator(tracker, patterns, guessing=guessing)
    config = config_for_steps({"recursion_limit": 10_000, **(graph.config or {})}, [])
    r.context = StepContext(handler_verdicts=r.cache.handler_verdicts, config=config, runtime=runtime)
    return Simulator(tracker, guessing=guessing).prediction_of(r, partial(work, r))


def _mode(graph: Any) -> Mode:
    """Async if a step or a tool can only be awaited."""
    bound = [node.bound for node in graph.nodes.values()]
    tools = [tool for each in bound for tool in getattr(each, "tools_by_name", {}).values()]
    return Mode(any(getattr(each, "func", True) is None for each in (*bound, *tools)))


def _hints(graph: Any) -> dict[str, Any]:
    schema = getattr(getattr(graph, "builder", None), "input_schema", None)
    return typing.get_type_hints(schema) if isinstance(schema, type) else {}


def _example(graph: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    hints, schema = _hints(graph), getattr(getattr(graph, "builder", None), "input_schema", None)
    is_model = isinstance(schema, type) and issubclass(schema, BaseModel)
    required = (
        [name for name, field in schema.model_fields.items() if field.is_required()] if is_model and schema else []
    )
    return {key: _value(key, hints.get(key)) for key in (*required, *keys, *{"messages"} & set(hints))}


def _value(key: str, hint: Any) -> Any:
    if key == "messages":
        return [("user", "an example")]
    kind = typing.get_origin(hint) or hint
    if kind is list:
        return [_value(f"{key} {number}", next(iter(typing.get_args(hint)), str)) for number in (1, 2, 3)]
    return EXAMPLES.get(kind, f"example {key}") if isinstance(kind, Hashable) else key


def _missing_key(prediction: Prediction, graph: Any, so_far: dict[str, Any]) -> str | None:
    """The state key whose absence made the predicted run fail. A prompt template quotes the missing keys first."""
    message = str(prediction.error.args[0]) if isinstance(prediction.error, KeyError) and prediction.error.args else ""
    named = (message, *re.findall(r"'(\w+)'", message))
    return next((key for key in named if key in _hints(graph) and key not in so_far), None)


def _waves(prediction: Prediction) -> list[ExplainedCall]:
    """Schedule the calls as if each took the same time."""
    ends: dict[Hashable, int] = {}
    starts: dict[int, tuple[int, int]] = {}  # the real run's clock at each superstep, plain and wrapped
    clocks: dict[Hashable, tuple[int, int]] = {}  # and in each task
    passed: dict[Hashable, int] = {}  # when the real run gets past each count of obstacles
    latest, calls = (0, 0), []
    for call in prediction.calls:
        task = call.uid[0]
        plain, real = clocks.get(task) or starts.setdefault(call.superstep, latest)
        wave = _earliest(call, real, ends, passed, guessing=prediction.guessing)
        ends[call.uid] = wave + 1
        clocks[task] = plain + 1, max(real, wave + 1)
        latest = max(latest[0], plain + 1), max(latest[1], wave + 1)
        obstacle = why_not(call) or (needed(call) if call.needs else None)
        site = call.site and str(call.site)
        waits = obstacle and decision_of(obstacle)
        calls.append(ExplainedCall(call.step, call.request.kind, site, wave, plain, wave < real, waits))
    return calls


def _earliest(
    call: PredictedCall, real: int, ends: dict[Hashable, int], passed: dict[Hashable, int], *, guessing: bool
) -> int:
    obstacle = why_not(call)
    needs = call.needs | (obstacle.needs if obstacle else frozenset())
    after = max((ends.get(uid, 0) for uid in needs), default=0)
    if obstacle is None or (obstacle.code == "undecided" and obstacle.needs):
        return min(after, real)
    if obstacle not in call.hold:
        return real
    return min(max(after, passed.setdefault(call.obstacles, real)), real)
