"""Prints suggestions in the terminal."""

from __future__ import annotations

from rich.console import Console

from stepwise.report.suggest.accepting import snippet
from stepwise.report.suggest.suggestion import Advice, Suggestion
from stepwise.report.text import counted, duration, money, nearby, say

MAX_WITHHELD = 8


def render(out: Console, advice: Advice) -> None:
    found = counted(len(advice.suggestions), "suggestion")
    say(out, f"{counted(advice.runs, 'run')}  {found}", style="bold")
    for suggestion in advice.suggestions:
        draw(out, suggestion)
    out.print()
    if not advice.suggestions:
        say(out, "No setting that is safe to offer shows a gain when these runs are replayed.")
    for graph, ms in advice.together_ms.items():
        say(out, f"Savings do not add up. All that let {graph} call ahead save {duration(ms)} a run together.")
    for note in advice.notes:
        say(out, note)
    if advice.withheld:
        out.print()
        say(out, "Not offered", style="bold")
    for each in advice.withheld[:MAX_WITHHELD]:
        say(out, f"{each.subject}: {each.reason}.", indent=2)
    if len(advice.withheld) > MAX_WITHHELD:
        say(out, f"{len(advice.withheld) - MAX_WITHHELD:,} more: --json lists them all.", indent=2)


def draw(out: Console, suggestion: Suggestion) -> None:
    usd = suggestion.saving_usd or 0.0
    gains = [duration(suggestion.saving_ms)] * (suggestion.saving_ms >= 1) + [money(usd)] * (usd > 0)
    cost = f", and costs {money(-usd)} more" * (usd < 0)
    out.print()
    say(out, f"{suggestion.id}  saves about {' and '.join(gains)} a run of {suggestion.graph}{cost}", style="bold")
    for line in snippet(suggestion).splitlines():
        say(out, line, indent=2, wrap=False, style="cyan")
    if suggestion.requires:
        others = f"{', '.join(suggestion.requires)}. Accepting this accepts that too, so read its risk as well"
        say(out, others, indent=2, lead="with  ")
    say(out, suggestion.evidence, indent=2, lead="seen  ")
    if suggestion.site:
        say(out, nearby(suggestion.site), indent=2, lead="at    ", wrap=False)
    say(out, suggestion.risk, indent=2, lead="risk  ")
