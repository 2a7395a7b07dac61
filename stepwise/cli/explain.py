"""`stepwise explain`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console

from stepwise.cli import explain_agent
from stepwise.cli.loading import load_config, load_context, load_input
from stepwise.graph.explain import ExplainedCall, Explanation, explain
from stepwise.graph.loading import load_graph
from stepwise.report import declined
from stepwise.report.text import console, counted, say
from stepwise.trace.decisions.scout import HTTP_UNDECLARED

_UNDECLARED_GET = HTTP_UNDECLARED.filled(method="GET").reason


def explain_command(
    target: str,
    input_file: Path | None,
    as_json: bool,
    *,
    config_file: Path | None = None,
    context_file: Path | None = None,
) -> None:
    given = load_input(input_file) if input_file else None
    config, context = load_config(config_file), load_context(context_file)
    found = explain(load_graph(target), given, config=config, context=context)
    if as_json:
        print(json.dumps(_summary(found), indent=2))
    else:
        _render(console(), found)


def _depths(found: Explanation) -> dict[str, int]:
    def saved(calls: list[ExplainedCall]) -> int:
        return max((c.plain_wave for c in calls), default=0) - max((c.wave for c in calls), default=0)

    plain = max((call.plain_wave + 1 for call in (*found.calls, *found.calls_guessing)), default=0)
    on = plain - saved(found.calls)
    return {"plain": plain, "on": on, "speculate": min(on, plain - saved(found.calls_guessing))}


def _summary(found: Explanation) -> dict[str, Any]:
    calls = [
        {"step": c.step, "kind": c.kind, "site": c.site, "wave": c.wave + 1, "early": c.early}
        | {"waits": c.waits and asdict(c.waits)}
        for c in found.calls
    ]
    decisions = [asdict(decision) for decision in found.decisions]
    parts = [part._asdict() | {"cause": part.cause and asdict(part.cause)} for part in found.parts]
    return {"depth": _depths(found), "complete": found.complete, "calls": calls, "decisions": decisions, "parts": parts}


def _short(site: str | None) -> str:
    return (site or "").removeprefix(os.getcwd() + os.sep)


def _render(out: Console, found: Explanation) -> None:
    depth = _depths(found)
    if found.parts and depth["plain"] <= 1:  # the prediction has only the agent's first call, which says nothing
        say(out, explain_agent.lead(found.parts), style="bold")
        return explain_agent.draw(out, found.parts)
    if not depth["plain"]:
        say(out, "The scout found no model call or read to start early.", style="bold")
    elif depth["on"] == depth["plain"]:
        say(
            out,
            f"Nothing runs early: {counted(depth['plain'], 'call')} in a row, wrapped or not.",
            style="bold",
        )
    else:
        say(out, f"{depth['plain']} calls in a row become {depth['on']} (estimated).", style="bold")
    if depth["speculate"] < depth["on"]:
        say(out, f"With speculate=True they would become {depth['speculate']}.")
    if found.made_up:
        say(out, f"Analysed with example values for {', '.join(found.made_up)}. --input FILE gives real ones.")
    for wave, calls in groupby(sorted(found.calls, key=lambda call: call.wave), key=lambda call: call.wave):
        out.print()
        say(out, f"Wave {wave + 1}", style="bold")
        for call in calls:
            early = "early" if call.early else "in order"
            say(
                out,
                f"{call.step}: {call.kind} call, {early}, at {_short(call.site) or 'a library'}",
                indent=2,
            )
            if call.waits and call.waits.code == "needs-answer":
                say(out, call.waits.reason, indent=4, style="dim")
    if found.decisions:
        out.print()
        say(out, "What holds calls back", style="bold")
    for cause in declined.causes(found.decisions):
        declined.draw(out, cause, with_code=True)
    if any(each.reason == _UNDECLARED_GET and not each.fix for each in found.decisions):
        say(out, "A GET with no fix may act, or its URL is not known yet. After a run, try `stepwise suggest`.")
    if found.parts:
        explain_agent.draw(out, found.parts)
    elif not found.complete:
        out.print()
        say(out, "The scout cannot see further until the graph runs. Run it with STEPWISE_MODE=observe, "
            "and `stepwise show` estimates the whole run.")  # fmt: skip
