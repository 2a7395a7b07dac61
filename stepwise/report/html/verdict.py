"""The top of the page: the verdict and the findings, in the terminal's words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from stepwise.plugins import Finding
from stepwise.report import advice, declined, headline
from stepwise.report.html.markup import Content, Markup, coded, tag
from stepwise.report.summary import Summary
from stepwise.report.text import counted, duration, listed, moment, nearby, printable
from stepwise.trace.decisions.causes import DeclinedCause

MAX_OPEN = 3  # findings shown before the waterfall
_COLOURS = {"retries": "retry", "own code": "step", "SQL": "sql"}


def about(summary: Summary) -> str:
    status = f"failed with {summary.error or 'an error'}" if summary.status == "error" else summary.status
    mode = f"from {summary.source}" if summary.source else f"mode {summary.mode}{', speculate' * summary.speculate}"
    return " · ".join((f"run {printable(summary.id, 40)}", moment(summary.started_at), mode, status))


def tiles(figures: Iterable[tuple[str, str, str]]) -> Markup:
    """Each figure is a label, a value and a note."""
    return tag(
        "dl.tiles",
        (
            tag("div.tile", tag("dt", label), tag("dd.figure", value), tag("dd.note", note))
            for label, value, note in figures
        ),
    )


def verdict(summary: Summary) -> Iterator[Markup]:
    if lead := headline.lead(summary):
        span_id, site = headline.lead_span(summary), lead[1] and tag("code.note", nearby(lead[1]))
        button = span_id and tag("button", "Show its row", id="lead", type="button", data_span=span_id)
        yield tag(f"div.lead.{'failed' * (summary.status == 'error')}", tag("p", lead[0]), site, button or None)
    yield from (tag("p.warning", f"Warning: {warning}") for warning in summary.warnings)
    yield tiles((label.capitalize() or "Could save", value, note) for label, value, note in headline.figures(summary))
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
    if summary.findings:
        yield from ranked(summary.findings, MAX_OPEN)
    else:
        yield tag("p", "The audit found nothing to change in this run.")
    if causes := declined.causes(summary.decisions):
        title = f"What stepwise declined to speed up, for {counted(len(causes), 'reason')}"
        yield tag("details", tag("summary", title), tag("ul.findings", map(_cause, causes)))


def ranked(found: Sequence[Finding], limit: int, *, named: bool = False) -> Iterator[Markup]:
    """The first findings, and the rest folded away. With `named`, each says which graph it is about."""
    items = [_finding(finding, named) for finding in found]
    yield tag("ol.findings", items[:limit])
    if rest := items[limit:]:
        yield tag("details", tag("summary", counted(len(rest), "more finding")), tag("ol.findings", rest))


def _finding(finding: Finding, named: bool) -> Markup:
    gain = advice.saving(finding)
    words, _, pasted = (finding.fix or "").partition("\n")
    return tag(
        "li",
        tag(
            "div.gain",
            gain,
            tag("span.note", gain and f"{advice.basis(finding)}, estimated"),
            tag("span.note", advice.LAYERS.get(finding.layer)),
            tag("span.note", finding.graph) if named else None,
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


def _cause(cause: DeclinedCause) -> Markup:
    places = ((fix and tag("pre", fix), _where(site, cause.code)) for site, fix in cause.places)
    return tag("li", tag("p", listed(cause.steps) or "the run"), tag("div", tag("p", cause.reason), places))


def _where(site: str | None, code: str) -> Content:
    return tag("p.note", tag("code", f"{nearby(site)} · {code}" if site else code))
