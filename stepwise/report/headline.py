"""The leading figures in words, for both the terminal and the page."""

from __future__ import annotations

from typing import NamedTuple

from stepwise.report.summary import Summary
from stepwise.report.text import brief, counted, duration, listed, money, signed
from stepwise.report.verdict import ModelLatency
from stepwise.trace.decisions.causes import UNREAD

NOTICEABLE = 0.03  # of the total; a smaller difference is within a replay's error
OWN_CODE_MS = 100
MAX_VENDORS = 3
INFERRED = "This trace records no dependencies. They are inferred from the order of calls and the text that they quote."


class Figure(NamedTuple):
    label: str
    value: str
    note: str


def lead(summary: Summary) -> tuple[str, str | None] | None:
    """The report's first sentence, with the user's line that it is about."""
    if failed := summary.failure:
        where = brief(failed.step) + (f", in its call of {failed.call}" if failed.call else "")
        error = summary.error or failed.error or "an error"
        cause = f", from {failed.error}" if failed.error not in (None, error) else ""
        return f"Failed in {where}, after {duration(failed.at_ms)}: {error}{cause}.", failed.site
    if summary.status == "error":
        return f"Failed after {duration(summary.total_ms)}, in no step: {summary.error or 'an error'}.", None
    step, stored_ms = summary.slowest_step, summary.split.checkpointer_ms
    if stored_ms > (step.ms if step else 0.0):
        return (
            f"Speed up the checkpointer first: {duration(stored_ms)}, {stored_ms / summary.total_ms:.0%} of the run.",
            None,
        )
    if step is None:
        return None
    times = f" over {step.times:,} turns" if step.times > 1 else ""
    return f"Speed up {brief(step.name)} first: {duration(step.ms)}{times}, {step.share:.0%} of the run.", step.site


def lead_span(summary: Summary) -> int | None:
    """The id of the step or call that the first sentence is about."""
    if summary.status == "error":
        return summary.failure.id if summary.failure else None
    step = summary.slowest_step
    return step.id if step and step.ms >= summary.split.checkpointer_ms else None


def _floor(summary: Summary) -> Figure:
    if count := summary.unknown_dependencies:
        bound = f"at most {duration(summary.floor_ms)}"
        return Figure("floor", "unknown", f"{bound}: not all dependencies of {counted(count, 'call')} are known")
    basis = "inferred dependencies" if summary.source else "data dependencies"
    return Figure("floor", duration(summary.floor_ms), f"estimated: the least that its {basis} allow")


def figures(summary: Summary) -> list[Figure]:
    how = "predicted" if summary.whatif else "measured"
    found = [Figure("total", duration(summary.total_ms), f"{how}: end to end")]
    if summary.response_ms is not None:
        found.append(
            Figure(
                "response",
                duration(summary.response_ms),
                f"{how}: the full answer of {brief(summary.answered_by or '')}",
            )
        )
    if summary.first_token_ms is not None:
        where = (
            "the first text in the caller's stream"
            if summary.first_token_at == "caller"
            else "the start of that answer"
        )
        found.append(Figure("first token", duration(summary.first_token_ms), f"{how}: {where}"))
    elif summary.response_ms is not None:
        found.append(Figure("first token", "-", "not measured" if summary.source else "that answer was not streamed"))
    found.append(_floor(summary))
    found += [] if summary.source or summary.whatif else _savings(summary)
    found.append(_cost(summary))
    if summary.resumes:
        found.append(
            Figure(
                "pause", duration(summary.resumes.person_ms), "measured: from the pause to this run, not in the total"
            )
        )
    return found


def shares(summary: Summary) -> list[tuple[str, float | None]]:
    """The parts of the total, in milliseconds. None means not measured."""
    split = summary.split
    calls = [("model", split.model_ms), ("network", split.network_ms), ("tool", split.tool_ms)]
    calls += [(name, ms) for name, ms in (("SQL", split.sql_ms), ("checkpointer", split.checkpointer_ms)) if ms]
    return [*calls, ("queue", split.queue_ms), ("retries", split.retry_ms), ("own code", split.self_ms)]


def sentences(summary: Summary) -> list[str]:
    said = [_vendor(vendor) for vendor in summary.vendors[:MAX_VENDORS]]
    if summary.split.self_ms > max(summary.total_ms / 2, OWN_CODE_MS):
        said.append("Most of the time is in no recorded call: it is the app's own code, or work that nothing traces.")
    if earlier := summary.resumes:
        said.append(f"Resumes run {earlier.id}, which paused after {duration(earlier.total_ms)}.")
    elif summary.resumed:
        said.append("Resumes from a checkpoint. The store holds no paused run before it.")
    return [*said, *filter(None, [INFERRED if summary.source else _slack(summary)])]


def supposing(summary: Summary) -> list[str]:
    """For a what-if run: what was changed, and its effect."""
    if not (against := summary.whatif):
        return []
    given = against.conditions
    changes = {
        f"{signed(given.model_rtt_ms)} on each model request": given.model_rtt_ms,
        f"{signed(given.tool_rtt_ms)} on each tool request": given.tool_rtt_ms,
        f"the model {100 * (given.utilisation or 0):g}% busy": given.utilisation is not None,
        f"prompts {given.prompt_size:g} times the size": given.prompt_size != 1,
        f"the model {given.model_speed:g} times as fast": given.model_speed != 1,
        f"{listed(given.without)} left out": given.without,
    }
    share = f", {against.added_ms / against.recorded_ms:+.0%}" if against.recorded_ms else ""
    said = [
        f"With {' and '.join(words for words, applies in changes.items() if applies) or 'nothing changed'}, "
        f"{duration(against.recorded_ms)} becomes {duration(summary.total_ms)} ({signed(against.added_ms)}{share})."
    ]
    if against.wait_in_service_times is not None:
        said.append(f"Each model call waits {against.wait_in_service_times:.1f} service times on average (M/M/1).")
    was, now = against.recorded_cost_usd, summary.cost_usd
    return said + ([f"{money(was)} becomes {money(now)}."] if was and now is not None and now != was else [])


def _savings(summary: Summary) -> list[Figure]:
    estimates = summary.estimates
    if summary.serving.pooled_calls or summary.serving.tier_calls:
        return [Figure("saved", "-", "pools save money, not time: see `stepwise cost`")]
    if estimates.on_saves_ms is None or estimates.speculate_saves_ms is None:
        plain = f"estimated: a plain run would take {duration(estimates.plain_ms)}"
        none = "no sooner than a plain run" if summary.early_calls or summary.merged_calls else "no call was sped up"
        return [Figure("saved", duration(summary.saved_ms), plain if summary.saved_ms else none)]
    return [
        Figure("saved", duration(0), "observe mode changes nothing"),
        Figure("", duration(estimates.on_saves_ms), 'estimated saving with mode="on"'),
        Figure("", duration(estimates.speculate_saves_ms), "estimated with speculate=True, if every guess is right"),
    ]


def _cost(summary: Summary) -> Figure:
    if summary.cost_usd is None:
        why = "no tokens were reported" if summary.tokens.input is None else f"no price for {listed(summary.unpriced)}"
        return Figure("cost", "-", why + ("" if summary.tokens.input is None else ": set one under [prices]"))
    left_out = f", without {counted(sum(summary.unpriced.values()), 'unpriced call')}" if summary.unpriced else ""
    return Figure("cost", money(summary.cost_usd), f"estimated: from tokens and prices{left_out}")


def _vendor(vendor: ModelLatency) -> str:
    name = f"{vendor.model} at {vendor.host}" if vendor.host else vendor.model
    speed = f" ({vendor.tokens_per_s:,.0f} tokens/s)" if vendor.tokens_per_s else ""
    server = f"{duration(vendor.server_ms)}{speed}"
    if vendor.network_ms is None:
        return f"A call to {name} takes {server}. The server reported no timing, so network time is unknown."
    near = "Mostly server time" if vendor.server_ms > vendor.network_ms else "Little time in either"
    lead = "Much network time" if vendor.verdict == "far" else near
    return f"{lead}: a call to {name} spends {server} in the server and {duration(vendor.network_ms)} on the network."


def _slack(summary: Summary) -> str | None:
    gains = (summary.saved_ms, summary.total_ms - summary.floor_ms, summary.estimates.speculate_saves_ms or 0)
    if summary.status != "ok" or summary.whatif or max(gains) > NOTICEABLE * summary.total_ms:
        return None
    if unread := [each.step for each in summary.decisions if each.code in UNREAD]:
        return f"Whether calls could start sooner is unknown: some code in {listed(unread)} was not understood."
    if summary.unknown_dependencies:
        why = next((each.reason for each in summary.decisions if each.code in ("shed", "resting", "budget")), None)
        return f"Whether calls could start sooner is unknown: {why or 'the scout did not see what each one needs'}."
    if any(not decision.applied for decision in summary.decisions):
        return "No slack found: nothing could safely start sooner. See what was declined, below."
    return "No slack: stepwise found nothing in this run that could have started sooner."
