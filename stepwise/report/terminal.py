"""A run's report for people: the verdict, the waterfall, then what was declined."""

from __future__ import annotations

import time

from rich.console import Console

from stepwise.report import served, waterfall
from stepwise.report.summary import Summary
from stepwise.report.text import counted, duration, printable, say
from stepwise.trace.model import Decision

MAX_DECLINED = 8
NOTICEABLE = 0.03  # of the total; a smaller difference is within a replay's error


def render(out: Console, summary: Summary) -> None:
    _heading(out, summary)
    out.print()
    _verdict(out, summary)
    out.print()
    if summary.steps:
        waterfall.draw(out, summary.steps, summary.total_ms)
        out.print()
    for line in _totals(summary) + served.lines(summary.serving):
        say(out, line)
    _declined(out, [decision for decision in summary.decisions if not decision.applied])


def _heading(out: Console, summary: Summary) -> None:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(max(summary.started_at, 0)))
    status = {"error": f"failed with {summary.error or 'an error'}"}.get(summary.status, summary.status)
    mode = [summary.mode] if summary.mode != "on" else ["speculate"] if summary.speculate else []
    parts = [printable(summary.graph, 60), f"run {summary.id}", when, *mode, status]
    say(out, "  ".join(parts), style="bold")


def _verdict(out: Console, summary: Summary) -> None:
    estimates = summary.estimates
    lines = [
        ("total", summary.total_ms, "measured"),
        ("floor", summary.floor_ms, "estimated: the least that its dependencies allow"),
    ]
    if estimates.on_saves_ms is None or estimates.speculate_saves_ms is None:
        plain = f"estimated: a plain run would take {duration(estimates.plain_ms)}"
        lines.append(("saved", summary.saved_ms, plain if summary.saved_ms else "no call was sped up"))
    else:
        lines.append(("saved", 0.0, "observe mode changes nothing"))
        lines.append(("", estimates.on_saves_ms, 'estimated saving with mode="on"'))
        lines.append(("", estimates.speculate_saves_ms, "estimated with speculate=True, if every guess is right"))
    for label, ms, note in lines:
        say(out, f"{label:<5} {duration(ms):>9}  {note}")
    if summary.resumes:
        earlier = summary.resumes
        say(
            out,
            f"{'pause':<5} {duration(earlier.person_ms):>9}  measured: the person's time, not in the total",
        )
        say(out, f"Resumes run {earlier.id}, which paused after {duration(earlier.total_ms)}.")
    elif summary.resumed:
        say(out, "Resumes from a checkpoint. The store holds no paused run before it.")
    if slack := _slack(summary):
        out.print()
        say(out, slack)


def _slack(summary: Summary) -> str | None:
    gains = (summary.saved_ms, summary.total_ms - summary.floor_ms, summary.estimates.speculate_saves_ms or 0)
    if summary.status != "ok" or max(gains) > NOTICEABLE * summary.total_ms:
        return None
    if any(not decision.applied for decision in summary.decisions):
        return "No slack found: nothing could safely start sooner. See what was declined, below."
    return "No slack: stepwise found nothing in this run that could have started sooner."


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
        f"{duration(summary.scout_ms)} of scout CPU",
    ]
    lines = [", ".join(parts) + ".", ", ".join(times) + "."]
    if tokens.input is None:
        lines.append("Tokens: not reported.")
    elif tokens.input or tokens.output:
        lines.append(f"Tokens: {tokens.input:,} in ({tokens.cached:,} cached), {tokens.output:,} out.")
    if wasted.calls:
        spent = (wasted.tokens.input or 0) + (wasted.tokens.output or 0)
        cost = "tokens not reported" if wasted.tokens.input is None else f"{counted(spent, 'token')} more"
        lines.append(f"Wasted: {counted(wasted.calls, 'call')} sent early and never used, {cost}.")
    return lines


def _declined(out: Console, decisions: list[Decision]) -> None:
    """One entry for each cause, since a shared helper holds back many steps for the same reason."""
    causes: dict[tuple[str | None, str, str | None], list[str]] = {}
    for decision in decisions:
        causes.setdefault((decision.site, decision.reason, decision.fix), []).append(decision.step)
    if causes:
        out.print()
        say(out, "Declined", style="bold")
    fixable_first = sorted(causes.items(), key=lambda cause: cause[0][2] is None)
    for (site, reason, fix), steps in fixable_first[:MAX_DECLINED]:
        names = list(dict.fromkeys(steps))
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        say(out, f"{', '.join(names[:3])}{more}: {reason}", indent=2)
        # Never wrapped: a path is for clicking and a fix is for pasting.
        for label, value in (("at", site), ("fix:", fix)):
            if value:
                say(out, f"{label} {value}", indent=4, wrap=False)
    if len(causes) > MAX_DECLINED:
        say(out, f"{len(causes) - MAX_DECLINED} more: --json lists them all.", indent=2)
