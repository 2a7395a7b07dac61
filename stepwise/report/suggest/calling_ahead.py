"""Which request patterns and functions to declare, and whether to `speculate`.

These interact: a declared read may gain nothing until a branch before it is guessed. So all that the rule allows are
tried together, and then each that the others do not need is dropped, the riskiest first.
"""

from __future__ import annotations

import re
from collections import Counter
from statistics import median

from stepwise.report.analysed import AnalysedRun
from stepwise.report.audit.graph_runs import MAX_REPLAYS, GraphRuns, Occurrence, grouped
from stepwise.report.suggest.replaying import SPECULATE, Option, Options, ReplayedRun, call_names
from stepwise.report.suggest.suggestion import Advice, Suggestion, Withheld, id_of, is_worth
from stepwise.report.text import counted, duration, listed
from stepwise.settings import patterns
from stepwise.settings.options import names_step
from stepwise.trace.decisions.offers import READING_METHODS, Vetoes, asks_a_model
from stepwise.trace.decisions.scout import OUT_OF_TIME
from stepwise.trace.model import Trace
from stepwise.trace.rehearsals import Declarable, RunShape

USUAL_SHARE = 0.7  # a branch is guessed once it has gone one way this often
FEWEST_RUNS_TO_GUESS = 2
MAX_PATTERNS = 12
_REFUSAL = re.compile("Validation|OutputParser|ContentFilter|Refusal|BadRequest|PermissionDenied")  # not an outage

REQUEST_RISK = (
    "Every request that matches must change nothing on its server, since it may be sent early, twice, or in a run "
    "that then stops."
)
RISKS = {
    "read_only": "It must change nothing and be safe on another thread, since it may run early, twice, or in a run "
    "that then stops.",
    "harmless": "No later call may depend on what it does, or be something that it could refuse.",
    "speculate": "No branch, check or side effect may exist to keep text from a model or a service, since a guessed "
    "call is sent, and billed, before they are decided.",
}


def advise(advice: Advice, graph: GraphRuns, vetoes: Vetoes) -> None:
    if _observed_in_part(graph):
        advice.notes.append(
            f'The scout often used up its CPU time while it observed {graph.graph}, so what mode = "on" saves, and '
            "what a declaration or `speculate` would add, is unknown. Record a few runs in that mode."
        )
    elif any(run.trace.status in ("ok", "paused") for run in graph.runs):
        _Chooser(advice, graph, vetoes).choose()
    else:
        advice.notes.append(f"No run of {graph.graph} finished, so none can be replayed.")
        _withhold_guessing(advice, graph)


def _observed_in_part(graph: GraphRuns) -> bool:
    """Whether it was only observed, and often not to its end. Mode "on" evaluates less, and may find much more."""
    scouted = [run.trace for run in graph.runs if run.trace.scout_ms]
    warm = scouted[1:] or scouted
    cut_short = sum(any(each.reason == OUT_OF_TIME.reason for each in trace.decisions) for trace in warm)
    return all(run.trace.mode == "observe" for run in graph.runs) and 2 * cut_short >= max(1, len(warm))


def _withhold_guessing(advice: Advice, graph: GraphRuns) -> bool:
    """Whether a check on a model's answer was seen to stop a run. A guess would have sent what it kept back."""
    for step in graph.where(lambda span: span.kind == "step" and span.status == "error"):
        calls = [child.span for child in step.node.children if child.span.kind != "step"]
        if step.span.guard or (calls and (calls[-1].status == "ok" or _REFUSAL.search(calls[-1].error or ""))):
            reason = f"the step {step.span.name} stopped run {step.run.trace.id[:8]} on an answer, as a guard does"
            advice.withheld.append(Withheld(graph.graph, SPECULATE.setting, reason))
            return True
    if ending := _ended_early(graph):
        reason = (
            f"run {ending.run.trace.id[:8]} ended on the answer of the step {ending.location.step.span.name}, as at a "
            "guard. Add that step to `gates` and record again, so that only what follows it is guessed"
        )
        advice.withheld.append(Withheld(graph.graph, SPECULATE.setting, reason))
    return ending is not None


def _ended_early(graph: GraphRuns) -> Occurrence | None:
    """The last call of a run, if it asked a model outside a gate, and the longest run made most of its calls later.

    An agent's loop also ends on an answer, but the longest run comes back to that step.
    """
    made = graph.where(lambda span: span.kind != "step" and span.how != "wasted")
    own = (call for call in made if call.location.outermost is call.node and call.run.trace.status == "ok")
    runs = sorted(grouped(own, lambda call: call.run).values(), key=len)
    backwards = [call.location.path for call in reversed(runs[-1])] if runs else []
    for *before, last in runs:
        skipped = backwards.index(last.location.path) if last.location.path in backwards else 0
        if skipped > len(before) and last.span.kind == "model" and not last.location.step.span.guard:
            return last
    return None


def _may_hide_a_gain(trace: Trace) -> bool:
    """Whether it made several calls, and was shed or had an undeclared GET."""
    calls = [span for span in trace.spans if span.kind != "step"]
    undeclared = any((span.pattern or "").startswith(READING_METHODS) for span in calls)
    return len(calls) > 1 and (undeclared or any(each.code == "shed" for each in trace.decisions))


class _Chooser:
    """One graph's options.

    Fields:
        _shares: by call, the share of the runs that make it.
        _runs: the latest that finished.
        _given: the options that are in force already.
        _sites: the options that may be offered, the riskiest first, each with its `file:line`.
    """

    def __init__(self, advice: Advice, graph: GraphRuns, vetoes: Vetoes) -> None:
        self._advice, self._graph, self._vetoes = advice, graph, vetoes
        counts = Counter(name for run in graph.runs for name in call_names(run).values())
        self._shares = {name: count / len(graph.runs) for name, count in counts.items()}
        usual = {name for name, share in self._shares.items() if share >= USUAL_SHARE}
        finished = [run for run in graph.runs if run.trace.status in ("ok", "paused")][-MAX_REPLAYS:]
        shapes = [RunShape(run.trace) for run in finished]
        observed = [run.trace for run in graph.runs if run.trace.mode == "observe" and run.trace.scout_ms]
        sampled = [*map(RunShape, observed[-MAX_REPLAYS:])]
        self._runs = [ReplayedRun(run, graph.settings.home, usual, shapes, sampled) for run in finished]
        self._total_ms = median(run.trace.total_ms for run in finished)
        self._given: Options = frozenset()
        self._sites: dict[Option, str | None] = {}
        self._consider_guessing(finished[-1])
        self._consider_functions()
        self._consider_requests()

    def _consider(self, option: Option, site: str | None, *, in_force: bool, veto: str | None) -> None:
        if in_force:
            self._given |= {option}
        elif veto:
            self._advice.withheld.append(Withheld(self._graph.graph, option.value, veto))
        else:
            self._sites[option] = site

    def _consider_guessing(self, latest: AnalysedRun) -> None:
        if self._graph.settings.speculate or latest.trace.speculate:
            self._given |= {SPECULATE}
            if not self._graph.settings.speculate:
                self._advice.notes.append(
                    f"The latest run of {self._graph.graph} used speculate, so it is taken to be on. If that was "
                    "only a trial, add `speculate = true` to stepwise.toml, or record another run."
                )
        elif not _withhold_guessing(self._advice, self._graph) and len(self._graph.runs) >= FEWEST_RUNS_TO_GUESS:
            decisions = (each for run in self._runs for each in run.run.trace.decisions)
            self._sites[SPECULATE] = next((each.site for each in decisions if "speculate" in (each.fix or "")), None)

    def _consider_functions(self) -> None:
        settings = self._graph.settings
        met: dict[str, list[Declarable]] = {}
        for run in self._runs:
            for candidate in run.rehearsal.candidates if run.rehearsal else ():
                met.setdefault(candidate.name, []).append(candidate)
        for name, sightings in met.items():
            veto = "it was seen to write, or stands behind an approval" if any(c.writes for c in sightings) else None
            veto = veto or self._vetoes.of_function(name, (step for each in sightings for step in each.steps))
            in_force = names_step(settings.read_only + settings.harmless, name)
            self._consider(Option(sightings[-1].setting, name), sightings[-1].site, in_force=in_force, veto=veto)

    def _consider_requests(self) -> None:
        spans = [span for run in self._runs for span in run.run.trace.spans if span.pattern and not asks_a_model(span)]
        times: Counter[str] = Counter()
        for span in spans:
            times[span.pattern or ""] += round(span.end_ms - span.start_ms)
        sites = {span.pattern: span.site for span in spans}
        for pattern, _ in times.most_common(MAX_PATTERNS):
            in_force = bool(patterns.first_match(self._graph.settings.read_only, *pattern.split(" ", 1)))
            veto = self._vetoes.of_request(pattern)
            self._consider(Option("read_only", pattern), sites[pattern], in_force=in_force, veto=veto)

    def _savings(self, options: Options) -> list[float]:
        return [max(0.0, run.saving_ms(self._given, self._given | options)) for run in self._runs]

    def _saving_ms(self, options: Options) -> float:
        """The median of the runs that gain, since a process's first run is slow, times the share that those are."""
        gains = [ms for ms in self._savings(options) if ms >= 1]
        return median(gains) * len(gains) / len(self._runs) if gains else 0.0

    def _adds(self, option: Option, others: Options) -> bool:
        return is_worth(self._saving_ms(others | {option}) - self._saving_ms(others - {option}), self._total_ms)

    def choose(self) -> None:
        kept = frozenset(self._sites)
        for option in self._sites:  # one that does harm would make the others seem useless
            kept -= {option} if is_worth(self._saving_ms(kept - {option}) - self._saving_ms(kept), 0) else set()
        for option in self._sites:
            kept = kept if self._adds(option, kept) else kept - {option}
        for option in filter(kept.__contains__, self._sites):
            others = kept - {option}
            for other in self._sites:
                others = others - {other} if self._adds(option, others - {other}) else others
            self._advice.suggestions.append(self._suggestion(option, others))
        if len(kept) > 1:
            self._advice.together_ms[self._graph.graph] = self._saving_ms(kept)
        self._note_limits()

    def _suggestion(self, option: Option, required: Options) -> Suggestion:
        options = required | {option}
        savings = self._savings(options)
        typical = self._runs[savings.index(sorted(savings)[(len(savings) + savings.count(0.0)) // 2])]
        moved = typical.moved(self._given | required, self._given | options)
        locations = typical.run.locations
        steps = listed(locations[span.id].path for span in moved if span.id in locations)
        what = f"{counted(len(moved), 'more call')} in {steps} would go early" if moved else "calls would start sooner"
        if str(option.value).endswith("/*") or "/*/" in str(option.value):
            what += ". A `*` in the path stands for what traces leave out, so narrow it if you can"
        gaining = sum(ms >= 1 for ms in savings)
        names = call_names(typical.run)
        # A call that a share p of runs make is wasted in the others.
        wasted = [(typical.run.cost([span.id]), 1 - self._shares[names[span.id]]) for span in moved if span.id in names]
        waste_usd = sum(usd * share for usd, share in wasted if usd) if option == SPECULATE else 0.0
        return Suggestion(
            setting=option.setting,
            value=option.value,
            graph=self._graph.graph,
            saving_ms=self._saving_ms(options),
            saving_usd=-waste_usd or None,
            evidence=f"Replayed with it, {gaining} of {counted(len(savings), 'run')} end sooner. In run "
            f"{typical.run.trace.id[:8]}, which took {duration(typical.run.trace.total_ms)}, {what}.",
            risk=REQUEST_RISK if patterns.is_request_pattern(str(option.value)) else RISKS[option.setting],
            site=self._sites[option],
            requires=sorted(id_of(*each) for each in required),
        )

    def _note_limits(self) -> None:
        name, notes = self._graph.graph, self._advice.notes
        observed = [run.on_saves_ms(self._given) for run in self._runs if run.run.trace.mode == "observe"]
        if self._runs[-1].run.trace.mode == "observe":
            gain = duration(median(observed)) if is_worth(median(observed), self._total_ms) else "nothing"
            notes.append(
                f'{name} was only observed. mode = "on" alone saves {gain} a run, and any suggestion needs it.'
            )
        unrehearsed = [run.run.trace for run in self._runs if run.rehearsal is None]
        if len(unrehearsed) == len(self._runs) and any(map(_may_hide_a_gain, unrehearsed)):
            notes.append(
                f"No run of {name} was rehearsed, so declarations could not be tried. Record a few runs in a new "
                "process that has CPU to spare, with this home."
            )
        if len(self._graph.runs) < FEWEST_RUNS_TO_GUESS:
            notes.append(f"One run of {name} cannot show which way its branches usually go. Record a few more.")
