"""One side of `stepwise compare`, or the runs of `stepwise check --replay`, in a process of its own.

In a shared process the second run would find imports done, connections open, the app's caches full and its
fake models advanced, which changes both its time and its result. The two processes talk through pipes, since an input
and a reply may hold credentials.
"""

from __future__ import annotations

import asyncio
import copy
import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from stepwise.graph import recording as network
from stepwise.graph.compare import comparable
from stepwise.graph.loading import async_only, context_of, describe, load_graph
from stepwise.graph.recording.decks import Capture, Fit, Playback
from stepwise.graph.recording.format import Exchange, Recording
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.secrets import environment_secrets, secret_variables
from stepwise.trace import store
from stepwise.trace.format import encode
from stepwise.trace.recorder import listen

STDOUT, STDERR = 1, 2
PLACEHOLDER_KEY = "placeholder-for-a-replay"
# With these, `invoke` streams and returns the chunks.
STREAMING = {"stream_mode": ["messages", "values"], "subgraphs": True}
# These change a request or where it goes, so no recorded reply would fit. A cache must not keep a replayed answer.
OFF_IN_A_REPLAY: dict[str, Any] = {
    **dict.fromkeys(("cache_marks", "reuse_prefixes", "warm_prefixes", "pooling", "share_limits"), False),
    **dict.fromkeys(("cache_retrievals", "cache_embeddings")),
    "routes": [],
}


@dataclass
class TrialRequest:
    """What a child process is to run."""

    recording: Recording  # the graph and its input, and for a replay the exchanges
    options: dict[str, Any]
    network: Literal["live", "record", "replay"]
    warm_up: int = 0  # runs that come first and are not reported
    plain_ms: float | None = None  # of the other side. With it, the reported run is stored


@dataclass
class TrialResult:
    ms: float = 0.0
    outcome: Any = None  # a `comparable` dict, with a `result` or an `error`
    run: str | None = None  # the id of its trace
    trace: str = ""  # in the format of a trace file
    exchanges: list[Exchange] = field(default_factory=list)  # these three are of a run that was recorded
    secrets: list[str] = field(default_factory=list)
    key_variables: list[str] = field(default_factory=list)
    fit: Fit | None = None  # of a replay
    refused: str | None = None  # why it could not run


_TRIALS, _RESULTS = TypeAdapter(TrialRequest), TypeAdapter(TrialResult)


def in_a_child(trial: TrialRequest) -> TrialResult:
    side = "plain" if trial.options["mode"] == "off" else "wrapped"
    keys = dict.fromkeys(trial.recording.key_variables if trial.network == "replay" else (), PLACEHOLDER_KEY)
    given = {name: value for name, value in os.environ.items() if value or name not in keys}  # CI leaves them empty
    done = subprocess.run(
        [sys.executable, "-P", "-m", "stepwise.cli.trial"],
        env=keys | given | {"STEPWISE_MODE": trial.options["mode"]},  # for graphs that the app wraps itself
        input=json.dumps(_TRIALS.dump_python(trial)).encode(),
        stdout=subprocess.PIPE,
    )
    if not done.stdout:
        raise StepwiseError(f"The {side} run ended its process, with exit code {done.returncode}, before it returned.")
    if (result := _RESULTS.validate_python(json.loads(done.stdout))).refused:
        raise StepwiseError(result.refused)
    return result


def run(trial: TrialRequest) -> TrialResult:
    import stepwise

    recording, options = trial.recording, trial.options
    deck = Playback(recording.exchanges) if trial.network == "replay" else Capture()
    if trial.network != "live":
        network.install(deck)
    options = options | OFF_IN_A_REPLAY if isinstance(deck, Playback) else options
    graph = stepwise.wrap(load_graph(recording.target), **options)
    with asyncio.Runner() as runner:
        for _ in range(trial.warm_up):
            _timed(graph, recording, runner)
            if isinstance(deck, Playback):
                deck.rewind()
        if isinstance(deck, Playback):
            sys.addaudithook(deck.note_event)
        result = _timed(graph, recording, runner, trial.plain_ms)
    if isinstance(deck, Playback):
        result.fit = deck.finish()
    else:
        result.exchanges, result.secrets = deck.exchanges(), [*deck.secrets, *environment_secrets()]
        carried = {name for name, value in secret_variables().items() if any(value in each for each in deck.secrets)}
        result.key_variables = sorted(carried | {name for name in os.environ if name.endswith("_API_KEY")})
    return result


def _timed(graph: Any, recording: Recording, runner: asyncio.Runner, plain_ms: float | None = None) -> TrialResult:
    value, config, fields = copy.deepcopy((recording.input, recording.config, recording.context))
    if graph.checkpointer:
        config["configurable"] = {"thread_id": str(uuid.uuid4())} | config.get("configurable", {})
    context, use_async = context_of(graph, fields), recording.use_async or async_only(graph)
    outcome: dict[str, Any]
    with listen(stored=False) as traces:
        began = time.perf_counter()
        try:
            invoke = graph.ainvoke if use_async else graph.invoke
            result = invoke(value, config, context=context, **(STREAMING if recording.stream else {}))
            result = runner.run(result) if use_async else result
            outcome = {"result": _last_state(result) if recording.stream else result}
        except Exception as error:
            outcome = {"error": describe(error)}
        elapsed_ms = (time.perf_counter() - began) * 1000
    if not traces:
        return TrialResult(elapsed_ms, comparable(outcome))
    trace = traces[-1]
    if plain_ms is not None:
        trace.measured_saving_ms = plain_ms - elapsed_ms
        store.save(trace, graph.channels.settings)
    return TrialResult(elapsed_ms, comparable(outcome), trace.id, encode(trace).decode())


def _last_state(chunks: list[tuple[tuple[str, ...], str, Any]]) -> Any:
    """The graph's own last values. Tokens are not compared, since steps side by side may mix theirs in any order."""
    return next((chunk for subgraph, mode, chunk in reversed(chunks) if mode == "values" and not subgraph), None)


def main() -> None:
    trial = _TRIALS.validate_python(json.load(sys.stdin.buffer))
    with os.fdopen(os.dup(STDOUT), "w") as reply:
        os.dup2(STDERR, STDOUT)  # what the app prints must not mix with the report
        try:
            result = run(trial)
        except StepwiseError as error:
            result = TrialResult(refused=str(error))
        json.dump(_RESULTS.dump_python(result), reply)


if __name__ == "__main__":
    main()
