"""The commands over many runs: `runs`, `stats`, `audit`, `diff` and `check`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stepwise.cli.viewer.overview import write_overview
from stepwise.cli.viewer.selection import RunFilter, uncollected, warn
from stepwise.report import advice, check, diff, stats, table
from stepwise.report.audit import audit
from stepwise.report.figures import RunFigures, figures
from stepwise.report.text import console, duration, moment, money, say, to_json
from stepwise.runtime.errors import StepwiseError
from stepwise.settings import options
from stepwise.settings.durations import Duration
from stepwise.trace.model import Trace
from stepwise.trace.prices import Prices


@uncollected()
def runs_command(selection: RunFilter, as_json: bool) -> None:
    settings = options.load()
    prices, out = Prices(settings), console()
    found = [figures(trace, prices) for trace in selection.runs(settings.home)]
    if as_json:
        print(to_json({"runs": found}))
    elif not found:
        say(out, selection.nothing(settings.home))
    else:
        ids = {run.id for run in found}
        width = next((n for n in (8, 16, 32) if len({each[:n] for each in ids}) == len(ids)), 200)
        head = ["run", "started", "graph", "status", "total", "steps", "cost"]
        table.draw(out, head, [_row(run, width) for run in found], names=2, words=4)
        if len(found) == selection.last:
            say(out, f"The latest {selection.last:,}. --last gives more.", style="dim")


def _row(run: RunFigures, width: int) -> list[str]:
    cost = "-" if run.cost_usd is None else money(run.cost_usd)
    return [
        run.id[:width],
        moment(run.started_at)[:-3],
        run.graph,
        run.status,
        duration(run.total_ms),
        f"{run.steps:,}",
        cost,
    ]


@uncollected()
def stats_command(selection: RunFilter, as_json: bool, html: Path | None = None) -> None:
    write_overview(html, selection)
    settings, out = options.load(), console()
    found = stats.stats(selection.some(settings.home), Prices(settings))
    if as_json:
        print(to_json({"graphs": found}))
        return
    for number, each in enumerate(found):
        out.print(end="\n" * bool(number))
        stats.render(out, each)


@uncollected()
def audit_command(selection: RunFilter, by_money: bool, as_json: bool, html: Path | None = None) -> None:
    traces = list(replace(selection, brief=False).some(options.load().home))
    findings, runs = audit(traces, by="money" if by_money else "time"), Counter(trace.graph for trace in traces)
    write_overview(html, selection, by_money=by_money)
    if as_json:
        print(to_json({"runs": len(traces), "graphs": runs, "findings": findings, "notes": advice.notes(traces)}))
    else:
        advice.render(console(), traces, findings)


@uncollected()
def diff_command(before: str | None, after: str | None, at: str | None, selection: RunFilter, as_json: bool) -> None:
    settings = options.load()
    found = diff.diff(*_sides(before, after, at, selection, settings.home), Prices(settings))
    if as_json:
        print(to_json(found))
    else:
        diff.render(console(), found)


def _sides(
    before: str | None, after: str | None, at: str | None, selection: RunFilter, home: Path
) -> tuple[list[Trace], list[Trace]]:
    def named(name: str | None) -> list[str] | None:
        if name is None:
            return None
        return [name] if os.path.exists(name) or "," not in name else [*filter(None, name.split(","))]

    if at:
        if after:
            raise StepwiseError("--at divides one set of runs. Give it with one file or folder, or with none.")
        chosen = replace(selection, sources=named(before))
        latest = next(replace(chosen, last=1).some(home))
        chosen = replace(chosen, like=None if selection.graph else latest)
        sides = [list(replace(chosen, until=at).runs(home)), list(replace(chosen, since=at).runs(home))]
        if not all(sides):
            side = "after" if sides[0] else "before"
            raise StepwiseError(f"No run of {selection.graph or latest.graph} began {side} {at!r}. Give another time.")
        return sides[0], sides[1]
    later = list((replace(selection, sources=named(after)) if after else replace(selection, last=1)).some(home))
    if before:
        return list(replace(selection, sources=named(before)).some(home)), later
    earlier = list(replace(selection, like=later[0], last=2).runs(home))[1:]
    if not earlier:
        raise StepwiseError(f"Only one run of {later[0].graph} is stored. Run it again, or name two runs or files.")
    return earlier, later


def _replayed(recordings: Sequence[Path], given: dict[str, Any]) -> Iterator[Trace]:
    from stepwise.cli.replay import replayed  # it imports LangChain, which reading traces does not need

    for path in recordings:
        trace, warnings = replayed(path, limits_first_token="max_first_token" in given)
        warn(warnings)
        yield trace


@uncollected()
def check_command(selection: RunFilter, flags: dict[str, Any], as_json: bool, recordings: Sequence[Path] = ()) -> int:
    settings, given = options.load(), {name: value for name, value in flags.items() if value is not None}
    given |= {name: Duration(given[name]) for name in ("max_latency", "max_first_token") if name in given}
    if recordings and selection != RunFilter():
        raise StepwiseError("--replay checks only the runs that it makes. Leave out the options that select others.")
    traces = _replayed(recordings, given) if recordings else selection.some(settings.home)
    checked = check.check(traces, settings, given)
    if as_json:
        print(to_json(checked))
    else:
        check.render(console(), checked)
    return 0 if checked.passed else 1
