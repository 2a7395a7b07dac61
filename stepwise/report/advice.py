"""Prints audit findings in the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rich.console import Console

from stepwise.plugins import Finding
from stepwise.report.figures import UNNAMED, identity
from stepwise.report.headline import INFERRED
from stepwise.report.text import counted, duration, listed, money, nearby, say
from stepwise.trace.model import Trace

FEW_RUNS = 20
LAYERS = {"steps": "Cut steps", "context": "Shrink context", "distance": "Move closer", "other": "Also"}


def saving(finding: Finding) -> str:
    """A finding's saving in words, or an empty string if it has no estimate."""
    gains = [duration(finding.saving_ms)] if (finding.saving_ms or 0) >= 0.5 and finding.saving_ms else []
    return " and ".join(gains + ([money(finding.saving_usd)] if finding.saving_usd else []))


def basis(finding: Finding) -> str:
    """What a saving is of. One run's differs from the mean of many, so every report says which it gives."""
    if finding.runs is None:
        return "a run"
    return "in this run" if finding.runs == 1 else f"on average over {finding.runs:,} runs"


def render(out: Console, traces: Sequence[Trace], findings: Sequence[Finding]) -> None:
    graphs = dict.fromkeys(trace.graph for trace in traces)
    say(out, f"{listed(graphs)}  {counted(len(traces), 'run')}  {counted(len(findings), 'finding')}", style="bold")
    if (unnamed := len({identity(trace) for trace in traces if trace.graph == UNNAMED})) > 1:
        say(out, f"{unnamed} different graphs are called {UNNAMED}. Name each with compile(name=...).")
    hows = Counter[str](span.how for trace in traces for span in trace.spans)
    done = {
        f"started {counted(hows['early'], 'call')} early": "early",
        f"merged {counted(hows['merged'], 'read')}": "merged",
    }
    if taken := [words for words, how in done.items() if hows[how]]:
        say(out, f"In these runs stepwise already {' and '.join(taken)}.")
    if any(trace.source for trace in traces):
        say(out, INFERRED)
    _draw(out, findings, named=len(graphs) > 1)
    out.print()
    if not findings:
        say(out, "Nothing to change was found.")
    elif sum(bool(saving(finding)) for finding in findings) > 1:
        say(out, "Each saving is estimated alone, so they do not add up.", style="dim")
    if len(traces) < FEW_RUNS:
        say(out, f"Record {FEW_RUNS} different inputs to find model calls that always answer the same.", style="dim")
    for note in notes(traces):
        say(out, note, style="dim")


def notes(traces: Sequence[Trace]) -> list[str]:
    """What the audit could not look for in these runs, and the setting that would let it."""
    keys = [{span.outline.key for span in trace.spans if span.outline} - {None} for trace in traces]
    runs_by_key = Counter(key for each in keys for key in each)
    if len(runs_by_key) < 2 or max(runs_by_key.values()) >= FEW_RUNS:
        return []
    return [
        f"These runs come from {len(runs_by_key):,} processes, whose prompts and answers cannot be compared. To find "
        "fixed decisions and cache misses across processes, record them with digest_key or store_content set."
    ]


def _draw(out: Console, findings: Sequence[Finding], *, named: bool) -> None:
    layer = None
    for number, finding in enumerate(findings, 1):
        if finding.layer != layer:
            out.print()
            say(out, LAYERS.get(layer := finding.layer, layer), style="bold")
        out.print()
        lead = f"{number:>2}. "
        say(out, f"{finding.message} [{finding.code}]", lead=lead, style="bold")
        gain = saving(finding)
        facts = {
            "graph": named and finding.graph,
            "saves": gain and f"{gain} {basis(finding)}, estimated",
            "seen": finding.evidence,
        }
        for label, text in facts.items():
            if text:
                say(out, text, indent=len(lead), lead=f"{label:<6}")
        if finding.site:
            say(out, nearby(finding.site), indent=len(lead), lead="at    ", wrap=False)
        words, *pasted = (finding.fix or "").split("\n")
        if words:
            say(out, words, indent=len(lead), lead="fix   ")
        for line in pasted:
            say(out, line, indent=len(lead) + 2, wrap=False, style="cyan")


def draw_first(out: Console, findings: Sequence[Finding], limit: int) -> None:
    worth = [finding for finding in findings if saving(finding)]
    if not worth:
        return
    out.print()
    say(out, "Change first", style="bold")
    for number, finding in enumerate(worth[:limit], 1):
        say(out, f"{finding.message} Saves about {saving(finding)} {basis(finding)}.", lead=f"{number:>3}. ")
        if finding.site:
            say(out, f"at {nearby(finding.site)}", indent=5, wrap=False)
    say(out, "`stepwise audit` gives the evidence, the fixes and the mean saving over all runs.", indent=2, style="dim")
