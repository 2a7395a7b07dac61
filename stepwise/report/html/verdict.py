"""The top of the page: the verdict and the findings, in the terminal's words."""

from __future__ import annotations

from collections.abc import Iterator

from stepwise.plugins import Finding
from stepwise.report import advice, headline
from stepwise.report.html.markup import Content, Markup, coded, tag
from stepwise.report.summary import Summary
from stepwise.report.text import counted, duration, listed, moment, nearby, printable
from stepwise.trace.model import Decision

MAX_OPEN = 3  # findings shown before the waterfall
_COLOURS = {"retries": "retry", "own code": "step"}


def heading(summary: Summary) -> Markup:
    status = f"failed with {summary.error or 'an error'}" if summary.status == "error" else summary.status
    mode = f"from {summary.source}" if summary.source else f"mode {summary.mode}{', speculate' * summary.speculate}"
    about = " · ".join((f"run {printable(summary.id, 40)}", moment(summary.started_at), mode, status))
    title = tag("div", tag("h1", printable(summary.graph, 200)), tag("p.note", about))
    return tag("header", title, tag("button", "Light or dark", id="theme", type="button"))


def verdict(summary: Summary) -> Iterator[Markup]:
    yield from (tag("p.warning", f"Warning: {warning}") for warning in summary.warnings)
    tiles = (
        tag("div.tile", tag("dt", label.capitalize() or "Could save"), tag("dd.figure", value), tag("dd.note", note))
        for label, value, note in headline.figures(summary)
    )
    yield tag("dl.tiles", tiles)
    yield from _split(summary)
    yield from (tag("p", sentence) for sentence in headline.sentences(summary))


def _split(summary: Summary) -> list[Markup]:
    parts, key, reached = [], [], 0.0
    for label, ms in headline.shares(summary):
        colour, share = _COLOURS.get(label, label), 100 * (ms or 0.0) / (summary.total_ms or 1.0)
        parts.append(tag(f"rect.{colour}", x=f"{reached:.2f}%", width=f"{share:.2f}%", height="100%"))
        value = ["not measured"] if ms is None else [tag("strong", duration(ms)), f" {share:.0f}%"]
        key.append(tag("span", tag(f"i.{colour}"), f"{label} ", value))
        reached += share
    return [tag("svg.split", parts, aria_hidden="true"), tag("div.key", key)]


def findings(summary: Summary) -> Iterator[Markup]:
    items = list(map(_finding, summary.findings))
    yield tag("ol.findings", items[:MAX_OPEN]) if items else tag("p", "The audit found nothing to change in this run.")
    if rest := items[MAX_OPEN:]:
        yield tag("details", tag("summary", counted(len(rest), "more finding")), tag("ol.findings", rest))
    if declined := list(_declined(summary.decisions)):
        title = f"What stepwise declined to speed up, for {counted(len(declined), 'reason')}"
        yield tag("details", tag("summary", title), tag("ul.findings", declined))


def _finding(finding: Finding) -> Markup:
    gain = advice.saving(finding)
    words, _, pasted = (finding.fix or "").partition("\n")
    return tag(
        "li",
        tag(
            "div.gain",
            gain,
            tag("span.note", gain and "a run, estimated"),
            tag("span.note", advice.LAYERS.get(finding.layer)),
        ),
        tag(
            "div",
            tag("strong", finding.message),
            finding.evidence and tag("p", coded(finding.evidence)),
            words and tag("p", coded(f"Fix: {words}")),
            pasted and tag("pre", pasted),
            _where(finding.site, finding.code),
        ),
    )


def _declined(decisions: list[Decision]) -> Iterator[Markup]:
    causes: dict[tuple[str, str, str | None, str | None], list[str]] = {}
    for decision in (decision for decision in decisions if not decision.applied):
        causes.setdefault((decision.code, decision.reason, decision.site, decision.fix), []).append(decision.step)
    for (code, reason, site, fix), steps in causes.items():
        yield tag(
            "li", tag("p", listed(steps)), tag("div", tag("p", reason), fix and tag("pre", fix), _where(site, code))
        )


def _where(site: str | None, code: str) -> Content:
    return tag("p.note", tag("code", f"{nearby(site)} · {code}" if site else code))
