"""`stepwise check --replay`, and what it and `stepwise compare` say of a replay."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from stepwise.cli.trial import TrialRequest, in_a_child
from stepwise.graph.recording import format as recordings
from stepwise.graph.recording.decks import Fit
from stepwise.report.text import counted, listed
from stepwise.runtime.errors import StepwiseError
from stepwise.settings import options
from stepwise.trace.format import decode
from stepwise.trace.model import Trace

WARM_UP = 4  # runs, which pay for imports and show `speculate` which way branches go


def replayed(path: Path, *, limits_first_token: bool) -> tuple[Trace, list[str]]:
    """The trace of today's code on a recording's input and replies, and warnings.

    `limits_first_token` says that the command gave such a budget. The settings may have one too.
    """
    given, recording = options.load(), recordings.load(path)
    settings = {"mode": "observe" if given.mode == "off" else given.mode, "store_traces": False}
    result = in_a_child(TrialRequest(recording, settings, "replay", WARM_UP))
    assert result.fit
    if result.fit.missing:
        raise StepwiseError(
            f"{path} holds no reply to {listed(result.fit.missing)}, so the code has changed since it was recorded. "
            "Make it again with `stepwise compare --record`."
        )
    if "error" in result.outcome or not result.trace:
        raise StepwiseError(f"The replay of {path} failed with {result.outcome.get('error', 'no trace')}.")
    trace, warnings = decode(result.trace, str(path))[0].trace, list(notes(result.fit))
    if not recording.stream and (limits_first_token or given.budget_of(trace.graph).max_first_token):
        warnings.append(
            "It was not streamed, so its first token counts as the end of the run. Make it again with "
            "`stepwise compare --stream --record`."
        )
    return trace, [f"{path}: {warning}" for warning in warnings]


def notes(fit: Fit) -> Iterator[str]:
    """Where a replayed run's requests departed from the recording."""
    sorts = {
        "differed from the recording, and got the reply recorded in that place": fit.changed,
        "came more often than in the recording": fit.repeated,
        "of the recording never came": fit.unused,
    }
    for what, requests in sorts.items():
        if requests:
            yield f"{counted(len(requests), 'request')} {what}: {listed(requests)}."
    if fit.other_connections:
        yield (
            f"The replay really opened {counted(fit.other_connections, 'connection')}. Only HTTP is recorded, so "
            "what went over those was done again."
        )
