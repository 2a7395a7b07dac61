"""Guesses an agent's next tool calls from how its earlier ones were made. It knows no domain.

    tools      the chance that each is called next, from `next_tool`
    values     for each argument of each read-only tool: the values at the sources that have supplied it before
    calls      the likeliest combinations of those, each with the chance that the run asks for it
    messages   one call, or one for each of several values, with the chance that the model says exactly that

The last three each have a table of `Odds`, which corrects what the levels before it give by such facts as where a value
came from, and whether it has been used yet. The tables hold the names of tools and arguments, and else only hashes.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, NamedTuple

from stepwise.lookahead.turns.next_tool import Evidence, NextTool, evidence_of
from stepwise.lookahead.turns.odds import Features, Odds, features, log_odds
from stepwise.lookahead.turns.transcript import Constant, Mention, Source, ToolCall, Transcript, Value

MAX_TOOLS = 64
MAX_FORMS = 3  # lists of argument names, for one tool
MAX_ARGUMENTS = 8
MAX_SOURCES = 12  # of one argument
MESSAGES_PER_SOURCE = 6
VALUES_PER_MESSAGE = 12
CALLS_PER_TOOL = 8
ALL = ""  # in place of an argument's name: all of a call's, taken from one record
VALUE_PRIOR = 0.3
VALUE_RATE, CALL_RATE, MESSAGE_RATE = 0.45, 0.1, 0.1
HOPELESS = 0.02  # a chance of a tool, or of its values, that is not worth the time to go on with
REPEATED = 3  # see `_Context.made`. The run has the answer to such a call already

# How old a value is, whether a later message has its source too, and its place among the unused values, or -1.
Standing = tuple[int, bool, int] | None


class Choice(NamedTuple):
    """A value that an argument may get."""

    chance: float  # if its tool is called
    value: Value
    features: Features
    cue: Hashable  # its likeliest source and how it stands there
    age: int  # 0 if it came since the model last spoke, 1 if for this question, and otherwise 2
    named: int  # see `_named`
    order: int  # in which a model that goes through a list would come to it


class Prospect(NamedTuple):
    """A call that the model may ask for, or a whole message of calls."""

    chance: float
    calls: tuple[ToolCall, ...]
    features: Features
    prior: float  # its chance before those


@dataclass(eq=False)
class Guess:
    """What was expected of one model call. Both lists have the likeliest first."""

    transcript: Transcript
    evidence: Evidence
    chances: dict[str, float]  # of each tool
    calls: list[Prospect] = field(default_factory=list)
    messages: list[Prospect] = field(default_factory=list)


class ModelReply(NamedTuple):
    """What a model really answered."""

    calls: tuple[ToolCall, ...]
    bare: bool  # it has no text or reasoning beside its calls


class Guesser:
    """What is known of one agent, for one tenant and credential. Any thread may use it, and `_lock` guards it.

    Fields:
        reads: the tools that were seen to be declared `read_only`. Only these are guessed.
        _forms: for each of them, the lists of argument names that it was called with, the latest last.
        _sources: for each tool and argument, the sources that have supplied it, the latest last.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.reads: set[str] = set()
        self._forms: dict[str, dict[tuple[str, ...], None]] = {}
        self._sources: dict[tuple[str, tuple[str, ...], str], dict[Source, None]] = {}
        self._values, self._calls, self._messages = Odds(VALUE_RATE), Odds(CALL_RATE), Odds(MESSAGE_RATE)
        self._next_tool = NextTool()

    @property
    def rows(self) -> int:
        return len(self._values) + len(self._calls) + len(self._messages) + len(self._next_tool)

    def guess(self, transcript: Transcript) -> Guess:
        with self._lock:
            evidence = evidence_of(transcript, self.reads)
            guess = Guess(transcript, evidence, self._next_tool.chances(evidence))
            context = _Context(transcript, self.reads, guess.chances)
            for tool in (tool for tool in self._forms if context.chances.get(tool, 0.0) > HOPELESS):
                new = (found for found in self._combinations(transcript, tool) if context.made(found[1]) < REPEATED)
                ranked = sorted(new, key=lambda found: -found[0])[:CALLS_PER_TOOL]
                calls = [self._call(context, rank, *found) for rank, found in enumerate(ranked)]
                guess.calls += calls
                guess.messages += self._whole_messages(context, calls, [found[2] for found in ranked])
            for prospects in (guess.calls, guess.messages):
                prospects.sort(key=lambda prospect: -prospect.chance)
            return guess

    def forms(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each read-only tool that has been called, with the names of the arguments that it was given."""
        with self._lock:
            return [(tool, form) for tool, forms in self._forms.items() for form in forms]

    def note_reads(self, names: Iterable[str]) -> None:
        with self._lock:
            self.reads.update([name for name in names if name not in self.reads][: MAX_TOOLS - len(self.reads)])

    def learn(self, guess: Guess, reply: ModelReply) -> None:
        """Learn from what the model answered where this was guessed."""
        with self._lock:
            news = [self._learn_sources(guess.transcript, call) for call in reply.calls if call.name in self.reads]
            guess = self.guess(guess.transcript) if any(news) else guess  # so that a new habit counts at once
            self._learn_values(guess.transcript, reply)
            self._next_tool.learn(guess.evidence, guess.chances, {call.name for call in reply.calls})
            of_use = reply.calls if self.reads.issuperset(call.name for call in reply.calls) else ()  # or else stale
            for prospect in guess.calls:
                self._calls.learn(prospect.features, prospect.prior, happened=prospect.calls[0] in of_use)
            for prospect in guess.messages:
                self._messages.learn(prospect.features, prospect.prior, happened=reply == (prospect.calls, True))

    # Values

    def _learn_sources(self, transcript: Transcript, call: ToolCall) -> bool:
        """Note where a real call's arguments stood. Returns whether any of that is new."""
        form = tuple(name for name, _ in call.arguments)
        if len(form) > MAX_ARGUMENTS:
            return False
        forms = self._forms.setdefault(call.name, {})
        new = _touch(forms, form)
        if len(forms) > MAX_FORMS:
            del forms[oldest := next(iter(forms))]
            for name in (*oldest, ALL):
                self._sources.pop((call.name, oldest, name), None)
        for name, value in _slots(call):
            known = self._sources.setdefault((call.name, form, name), {})
            found = transcript.together(value[1]) if value[0] is tuple else transcript.sources_of(value)
            for source in found[-MAX_SOURCES // 2 :]:
                new |= _touch(known, source)
            for source in list(known)[:-MAX_SOURCES]:
                del known[source]
        return new

    def _learn_values(self, transcript: Transcript, reply: ModelReply) -> None:
        given: dict[tuple[str, tuple[str, ...], str], set[Value]] = {}
        for call in reply.calls:
            for name, value in _slots(call):
                given.setdefault((call.name, tuple(dict(call.arguments)), name), set()).add(value)
        for key in given.keys() & self._sources.keys():
            for choice in self._choices(transcript, *key):
                self._values.learn(choice.features, VALUE_PRIOR, happened=choice.value in given[key])

    def _choices(self, transcript: Transcript, tool: str, form: tuple[str, ...], name: str) -> list[Choice]:
        """The values that an argument may get, the likeliest first."""
        slot = tool, name
        used = [value for call in transcript.calls if call.name == tool for n, value in _slots(call) if n == name]
        found: dict[Value, tuple[dict[Hashable, None], list[tuple[Source, Standing, int]]]] = {}
        ages: dict[Value, int] = {}
        for source in reversed(self._sources[tool, form, name]):
            for mention, standing in _standings(transcript, source, used):
                facts, cues = found.setdefault(mention.value, ({}, []))
                is_used, named = mention.value in used, _named(transcript, mention)
                facts.update(dict.fromkeys([(source, is_used), (source, standing), ("named", source, named)]))
                facts.update(dict.fromkeys([("stands", standing), ("named", named, is_used)]))
                cues.append((source, standing, named))
                ages[mention.value] = min(ages.get(mention.value, 2), standing[0] if standing else 2)
        choices = []
        for order, (value, (facts, cues)) in enumerate(found.items()):
            use = 0 if value not in used else 1 + (value == used[-1])
            of = features((slot, "used", use), ("used", use), *((slot, fact) for fact in facts))
            chance, named = self._values.chance(of, VALUE_PRIOR), max(cue[2] for cue in cues)
            choices.append(Choice(chance, value, of, cues[0], ages[value], named, order))
        return sorted(choices, key=lambda choice: -choice.chance)

    # Calls

    def _combinations(self, transcript: Transcript, tool: str) -> Iterator[tuple[float, ToolCall, tuple[Choice, ...]]]:
        seen: set[frozenset[tuple[str, Value]]] = set()
        for form in reversed(self._forms[tool]):
            best: list[tuple[float, tuple[Choice, ...]]] = [(1.0, ())]
            for name in form:
                choices = self._choices(transcript, tool, form, name)[:CALLS_PER_TOOL]
                longer = [
                    (chance * choice.chance, (*chosen, choice))
                    for chance, chosen in best
                    for choice in choices
                    if choice.value[0] is not str or all(choice.value != other.value for other in chosen)
                ]
                best = sorted(longer, key=lambda found: -found[0])[:CALLS_PER_TOOL]
            found = [(chance, chosen, [choice.value for choice in chosen]) for chance, chosen in best]
            if len(form) > 1:
                records = self._choices(transcript, tool, form, ALL)[:CALLS_PER_TOOL]
                found = [*((one.chance, (one,), list(one.value[1])) for one in records), *found[:3]]
            for chance, chosen, values in sorted(found, key=lambda one: -one[0]):
                call = ToolCall(tool, tuple(zip(form, values, strict=True)))
                if chance > HOPELESS and frozenset(call.arguments) not in seen:
                    seen.add(frozenset(call.arguments))
                    yield chance, call, chosen

    def _call(self, context: _Context, rank: int, fit: float, call: ToolCall, chosen: tuple[Choice, ...]) -> Prospect:
        tool, made, grade = call.name, context.made(call), _grade(fit)
        prior = context.chances[tool] * fit
        of = features(
            ("fit", grade, bool(chosen)),
            ("made", made),
            ("age", age := min((choice.age for choice in chosen), default=None), grade > 0, made > 0),
            (tool, "age", age, made > 0),
            (tool, "named", [choice.named for choice in chosen[:1]] == [2], made > 0),
            ("run", context.run_of(tool), grade > 0, made > 0),
            (tool, made),
            (tool, "fit", grade, min(rank, 2)),
            (tool, "rank", min(rank, 2), context.last),
            ("prior", _grade(prior)),
            *((tool, index, choice.cue) for index, choice in enumerate(chosen)),
        )
        return Prospect(self._calls.chance(of, prior), (call,), of, prior)

    # Messages

    def _whole_messages(
        self, context: _Context, calls: list[Prospect], chosen: list[tuple[Choice, ...]]
    ) -> Iterator[Prospect]:
        """The tool's likeliest call alone, and a call for each of the values that stand in one list with its own."""
        if not calls:
            return
        first = max(
            range(len(calls)), key=lambda index: calls[index].chance * math.prod(c.chance for c in chosen[index])
        )
        best, tool = calls[first], calls[first].calls[0].name
        alike = [
            ([choice.order for choice in choices], call.calls[0])
            for call, choices in zip(calls, chosen, strict=True)
            if not context.made(call.calls[0]) and call.chance > best.chance / 3
        ]
        batch = tuple(call for _, call in sorted(alike, key=lambda pair: pair[0]))
        for message in [best.calls, batch] if len(batch) > 1 else [best.calls]:
            kind, grade = (len(message) > 1, len(batch) > 1), _grade(best.chance)
            of = features(
                ("chance", grade, kind),
                ("style", context.style, kind),
                ("run", context.run_of(tool), kind[0], grade > 0),
                (tool, kind, "chance", grade),
                (tool, kind, "style", context.style),
                (tool, kind[0], context.made(message[0]) > 0, context.last),
                *((tool, kind[0], index, choice.cue) for index, choice in enumerate(chosen[first])),
            )
            yield Prospect(self._messages.chance(of, best.chance), message, of, best.chance)


class _Context:
    """What a transcript says about the next message, whichever tool that calls."""

    def __init__(self, transcript: Transcript, reads: set[str], chances: dict[str, float]) -> None:
        self._transcript, self.chances, said = transcript, chances, transcript.said
        self.last = transcript.steps[-1] if transcript.steps else None
        writes = [index for index, call in enumerate(transcript.recent) if call.name not in reads]
        self._since_write = transcript.recent[writes[-1] + 1 :] if writes else transcript.recent
        spoken = said[transcript.news - 1] if transcript.news else None
        self.style = spoken and (min(len(spoken.calls), 2), bool(spoken.text))

    def run_of(self, tool: str) -> int:
        """How many of the latest calls in a row were of this tool, up to three."""
        return len(list(takewhile(lambda call: call.name == tool, self._transcript.recent[:-4:-1])))

    def made(self, call: ToolCall) -> int:
        """0 if the call is new; 1 if it was made for an earlier question, 2 before a write, and 3 since."""
        transcript = self._transcript
        return (call in transcript.calls) + (call in transcript.recent) + (call in self._since_write)


def _standings(transcript: Transcript, source: Source, used: list[Value]) -> Iterator[tuple[Mention, Standing]]:
    """The values at a source. Each has how recent it is, and its place among the unused values beside it."""
    if isinstance(source, Constant):
        if value := transcript.constant(source):
            yield Mention(value), None
        return
    seen: set[Value] = set()
    for nth, (index, mentions) in enumerate(islice(transcript.at(source), MESSAGES_PER_SOURCE)):
        age, unused = (index < transcript.news) + (index < transcript.turn), 0
        for mention in mentions[:VALUES_PER_MESSAGE]:
            if mention.value not in seen:
                seen.add(mention.value)
                is_used = mention.value in used
                yield mention, (age, nth > 0, -1 if is_used else min(unused, 2))
                unused += not is_used


def _slots(call: ToolCall) -> list[tuple[str, Value]]:
    """A call's arguments, and all of them as one value if there are several."""
    values = tuple(value for _, value in call.arguments)
    return [*call.arguments, *[(ALL, (tuple, values))] * (len(values) > 1)]


def _named(transcript: Transcript, mention: Mention) -> int:
    """Whether the user has spoken of a value or of its record: 2 in the last message, and 1 in an earlier one."""
    last, ever = transcript.asked
    spoken = [label for label in mention.labels or (str(mention.value[1]).lower(),) if label in ever]
    return bool(spoken) + any(label in last for label in spoken)


def _grade(chance: float) -> int:
    return round(max(-4.0, min(3.0, log_odds(chance))))


def _touch(recent: dict[Any, None], key: Hashable) -> bool:
    """Move a key to the end. Returns whether it is new."""
    new = recent.pop(key, True) is True
    recent[key] = None
    return new
