"""`stepwise compare`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from stepwise.cli import replay
from stepwise.cli.loading import load_config, load_context, load_input
from stepwise.cli.trial import TrialRequest, TrialResult, in_a_child
from stepwise.graph.compare import ABSENT, differences
from stepwise.graph.recording import format as recordings
from stepwise.graph.recording.format import Recording
from stepwise.report.text import console, counted, duration, say
from stepwise.runtime.errors import StepwiseError
from stepwise.settings import options as settings

MAX_SHOWN = 10
EXCERPT = 64


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """The command's arguments."""

    target: str
    input_file: Path
    config_file: Path | None = None
    context_file: Path | None = None
    record: Path | None = None
    warm_up: int = 0
    live: bool = False
    speculate: bool = False
    use_async: bool = False
    stream: bool = False


def compare_command(asked: CompareOptions, as_json: bool) -> int:
    """Returns the exit code."""
    if asked.live and (asked.record or asked.warm_up):
        raise StepwiseError("--live records nothing, so it cannot go with --record or --warm-up. Leave it out.")
    if asked.record and not asked.record.parent.is_dir():  # found now, before a run is paid for
        raise StepwiseError(f"{asked.record} cannot be written, since {asked.record.parent} is not a folder. Make it.")
    given = settings.load()
    plain, wrapped = _trials(asked)
    found = list(differences(plain.outcome, wrapped.outcome))
    if not found and "error" in plain.outcome:
        raise StepwiseError(f"Both runs failed with {plain.outcome['error']}. Check the input in {asked.input_file}.")
    fit = wrapped.fit
    found += [{"path": "requests", "plain": ABSENT, "wrapped": name} for name in (fit.missing if fit else ())]
    notes = list(replay.notes(fit)) if fit else []
    notes += ["Routes are off in a replay. --live measures them."] * bool(fit and given.routes)
    report = {
        "plain_ms": round(plain.ms, 3),
        "wrapped_ms": round(wrapped.ms, 3),
        "equal": not found,
        "differences": found,
        "run": wrapped.run if given.store_traces else None,
        "replay": fit and asdict(fit),
        "notes": notes,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _render(report, asked)
    return 1 if found else 0


def _trials(asked: CompareOptions) -> tuple[TrialResult, TrialResult]:
    inputs = load_input(asked.input_file), load_config(asked.config_file), load_context(asked.context_file)
    recording = Recording(1, asked.target, *inputs, asked.use_async, stream=asked.stream)
    off, on = {"mode": "off"}, {"mode": "on"} | ({"speculate": True} if asked.speculate else {})
    if asked.live:
        plain = in_a_child(TrialRequest(recording, off, "live"))
        return plain, in_a_child(TrialRequest(recording, on, "live", plain_ms=plain.ms))
    plain = in_a_child(TrialRequest(recording, off, "record"))
    recording = replace(recording, exchanges=plain.exchanges, key_variables=plain.key_variables)
    if asked.record and "error" not in plain.outcome:
        recordings.save(asked.record, recording, tuple(plain.secrets))
    if asked.warm_up:  # the plain side must be as warm as the wrapped one
        plain.ms = in_a_child(TrialRequest(recording, off, "replay", asked.warm_up)).ms
    return plain, in_a_child(TrialRequest(recording, on, "replay", asked.warm_up, plain.ms))


def _render(report: dict[str, Any], asked: CompareOptions) -> None:
    out, found = console(), report["differences"]
    say(out, f"plain   {duration(report['plain_ms']):>9}")
    say(out, f"wrapped {duration(report['wrapped_ms']):>9}  {report['plain_ms'] / report['wrapped_ms']:.2f}x")
    warmth = f"after {counted(asked.warm_up, 'run')} to warm up" if asked.warm_up else "so both include their warm-up"
    say(out, f"One measurement each, in a fresh process, {warmth}.", style="dim")
    if fit := report["replay"]:
        say(
            out,
            f"The wrapped run sent no HTTP request: {fit['replayed']:,} were replayed, with their timings.",
            style="dim",
        )
    out.print()
    if not found:
        say(out, "The results are equal, generated ids aside.", style="bold")
    else:
        say(out, f"The results differ in {counted(len(found), 'place')}:", style="bold")
        for difference in found[:MAX_SHOWN]:
            plain, wrapped = _excerpts(difference["plain"], difference["wrapped"])
            say(out, difference["path"], indent=2)
            say(out, f"plain    {plain}", indent=4, wrap=False)
            say(out, f"wrapped  {wrapped}", indent=4, wrap=False)
        if len(found) > MAX_SHOWN:
            say(out, f"{len(found) - MAX_SHOWN:,} more: --json lists them all.", indent=2)
        causes = "A model that samples, a clock" if asked.live else "A clock"
        say(out, f"{causes} or a random number also makes two runs differ.")
    for note in report["notes"]:
        say(out, note)
    if report["run"]:
        say(out, f"See the wrapped run: stepwise show {report['run']}")


def _excerpts(*values: Any) -> list[str]:
    """Each value from just before the first character at which they differ."""
    texts = [json.dumps(value, ensure_ascii=False) for value in values]
    shared = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0)
    start = max(0, shared - EXCERPT // 3) if max(map(len, texts)) > EXCERPT else 0
    stop = start + EXCERPT - 3
    return [("..." if start else "") + text[start:stop] + ("..." if text[stop:] else "") for text in texts]
