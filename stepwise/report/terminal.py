"""Prints a run's report: the leading figures, the waterfall, then the optimisations that were declined."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text

from stepwise.report import advice, declined, headline, served, waterfall
from stepwise.report.summary import Summary
from stepwise.report.text import counted, duration, moment, nearby, printable, say
from stepwise.trace.model import Decision

MAX_DECLINED = 8
MAX_FINDINGS = 3
COLUMN = 9


def render(out: Console, summary: Summary) -> None:
    _heading(out, summary)
    out.print()
    if changes := headline.supposing(summary):
        say(out, " ".join(changes), style="bold")
        out.print()
    elif first := headline.lead(summary):
        say(out, first[0], style="bold red" if summary.status == "error" else "bold")
        if first[1]:
            say(out, f"at {nearby(first[1])}", indent=2, wrap=False)
        out.print()
    _verdict(out, summary)
    out.print()
    if summary.steps:
        waterfall.draw(out, summary.steps, summary.total_ms, assumed=bool(summary.unknown_dependencies))
        out.print()
    for line in _totals(summary) + served.lines(summary.serving):
        say(out, line)
    advice.draw_first(out, summary.findings, MAX_FINDINGS)
    _declined(out, [] if summary.whatif else summary.decisions)


def _heading(out: Console, summary: Summary) -> None:
    status = {"error": f"failed with {summary.error or 'an error'}"}.get(summary.status, summary.status)
    mode = [summary.source or summary.mode] if summary.mode != "on" else ["speculate"] if summary.speculate else []
    parts = [printable(summary.graph, 60), f"run {summary.id[:16]}", moment(summary.started_at), *mode, status]
    say(out, "  ".join(parts), style="bold")


def _verdict(out: Console, summary: Summary) -> None:
    for label, value, note in headline.figures(summary):
        say(out, note, lead=f"{label:<11} {value:>9}  ")
    out.print()
    shares, total = headline.shares(summary), summary.total_ms or 1.0
    columns = [(label, ms, max(COLUMN, len(label) + 2 * (len(label) > COLUMN))) for label, ms in shares]
    out.print(Text("".join(label.rjust(width) for label, _, width in columns), style="bold"), soft_wrap=True)
    for word in (duration, lambda ms: f"{ms / total:.0%}"):
        cells = (Text(f"{'-' if ms is None else word(ms):>{n}}", _heat((ms or 0) / total)) for _, ms, n in columns)
        out.print(Text.assemble(*cells), soft_wrap=True)
    if sentences := headline.sentences(summary):
        out.print()
    for sentence in sentences:
        say(out, sentence)


def _heat(share: float) -> str:
    return "red" if share >= 0.5 else "yellow" if share >= 0.2 else "" if share >= 0.005 else "dim"


def _totals(summary: Summary) -> list[str]:
    steps, tokens, wasted = summary.steps, summary.tokens, summary.wasted
    parts = [counted(sum(1 for step in steps if step.id), "step")]
    if summary.early_calls:
        parts.append(f"{counted(summary.early_calls, 'call')} started early")
    if summary.merged_calls:
        parts.append(f"{counted(summary.merged_calls, 'read')} merged")
    if retries := sum(step.retries for step in steps):
        parts.append(f"{retries:,} {'retry' if retries == 1 else 'retries'}")
    times = [
        f"{duration(sum(step.self_ms for step in steps if step.id))} in the steps' own code",
        f"{duration(sum(step.queue_ms for step in steps))} queued",
        *([] if summary.source else [f"{duration(summary.scout_ms)} of scout CPU"]),
    ]
    lines = [", ".join(parts) + ".", ", ".join(times) + "."]
    if tokens.input is None:
        lines.append("Tokens: not reported.")
    elif tokens.input or tokens.output:
        lines.append(f"Tokens: {tokens.input:,} in ({tokens.cached:,} cached), {tokens.output:,} out.")
    if wasted.calls:
        spent = (wasted.tokens.input or 0) + (wasted.tokens.output or 0)
        cost = "tokens not reported" if wasted.tokens.input is None else f"{counted(spent, 'token')} more"
        if spent and wasted.uncounted_calls:
            cost += f", and those of {counted(wasted.uncounted_calls, 'model call')} that reported none"
        lines.append(f"Wasted: {counted(wasted.calls, 'call')} sent early and never used, {cost}.")
    return lines


def _declined(out: Console, decisions: list[Decision]) -> None:
    if causes := declined.causes(decisions):
        out.print()
        say(out, "Declined", style="bold")
    for cause in causes[:MAX_DECLINED]:
        declined.draw(out, cause)
    if len(causes) > MAX_DECLINED:
        say(out, f"{len(causes) - MAX_DECLINED} more: --json lists them all.", indent=2)
