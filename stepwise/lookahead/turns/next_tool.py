"""Which tool a model will call next, if any, from what the conversation has just said.

It is a softmax regression over all of an agent's tools. Those that write are never guessed, but where one of them is
likely no read is, so they compete for the same probability. A conversation gives few examples, so with each
new one it goes over a few of the recent ones again.
"""

from __future__ import annotations

import math
import random
from array import array
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from stepwise.lookahead.turns.odds import FORGETTING, features
from stepwise.lookahead.turns.transcript import Transcript

NO_TOOL = ""
MAX_CHOICES = 128
MAX_WEIGHTS = 20_000
RATE, DAMPING = 0.13, 0.02  # as in `odds`
KEPT_EXAMPLES, REPEATED_EXAMPLES = 400, 3
ROWS_PER_EXAMPLE = 12  # about how many weights take as much memory
LEAST_ERROR = 0.04  # a smaller one changes no weight
QUESTION_WORDS, ANSWER_WORDS, RESULT_WORDS = 40, 30, 30

_dice = random.Random(0)  # the `random` module's own sequence belongs to the app


class Evidence(NamedTuple):
    """What one transcript says about the next tool. It holds only tools' names and hashes."""

    shared: Sequence[int]  # features that have a weight for each tool
    strengths: Sequence[float]  # how much each of those counts
    own: dict[str, list[int]]  # for each tool that has been called, features whose weights all tools share


def evidence_of(transcript: Transcript, reads: set[str]) -> Evidence:
    said, steps = transcript.said, transcript.steps
    asked = not said or said[-1].role != "to"  # the user spoke last
    called = [call.name for call in transcript.calls]
    facts = [(), *steps[-1:], ("two", *steps[-2:]), frozenset(reads.intersection(called))]
    groups: dict[str, Iterable[Hashable]] = {
        "called": set(called),
        "question": set(transcript.words(transcript.turn)[:QUESTION_WORDS]),
    }
    if asked:
        groups["shapes"] = transcript.shapes(transcript.turn)
        groups["answer"] = set(transcript.words(transcript.news - 1)[-ANSWER_WORDS:])
    else:
        words = transcript.words(len(said) - 1)[:RESULT_WORDS]
        facts.append(("result", said[-1].tool, *words))
        groups |= {"words": set(words), "pairs": set(pairwise(words))} if said[-1].is_prose else {}
    shared, strengths = array("q", [hash((asked, fact)) for fact in facts]), array("f", [1.0] * len(facts))
    for name, group in groups.items():
        hashes = [hash((asked, name, part)) for part in group]
        shared.extend(hashes)
        strengths.extend(len(hashes) ** -0.5 for _ in hashes)  # so that a long text does not outweigh a fact
    recent, last_read = {call.name for call in transcript.recent}, [name for name in called if name in reads][-1:]
    own = {
        tool: features(
            ("made", min(called.count(tool), 2), tool in recent, tool in reads, asked, called[-1] in reads),
            ("last", [tool] == last_read, tool == called[-1], asked),
            (tool, tool in recent),
        )
        for tool in set(called)
    }
    return Evidence(shared, strengths, own)


Weight = tuple[float, float]  # and the sum of the squares of its errors


class NextTool:
    """One agent's. Its guesser's lock guards it.

    Fields:
        _weights: by feature and then by tool, the row that was updated last coming last. A feature of
            `Evidence.own` has one weight, under `NO_TOOL`.
        _examples: the latest evidence, each with the tools that were called on it.
    """

    def __init__(self) -> None:
        self._tools = {NO_TOOL: 0.0}
        self._weights: dict[int, dict[str, Weight]] = {}
        self._size = 0
        self._examples: deque[tuple[Evidence, set[str]]] = deque(maxlen=KEPT_EXAMPLES)

    def __len__(self) -> int:
        return self._size + ROWS_PER_EXAMPLE * len(self._examples)

    def chances(self, evidence: Evidence) -> dict[str, float]:
        scores, rows = self._tools.copy(), self._weights
        for feature, strength in zip(evidence.shared, evidence.strengths, strict=True):
            for tool, (weight, _) in rows.get(feature, {}).items():
                scores[tool] += weight * strength
        for tool in evidence.own.keys() & scores.keys():
            scores[tool] += sum(rows[feature][NO_TOOL][0] for feature in evidence.own[tool] if feature in rows)
        most = max(scores.values())
        total = sum(math.exp(score - most) for score in scores.values())
        return {tool: math.exp(score - most) / total for tool, score in scores.items()}

    def learn(self, evidence: Evidence, chances: dict[str, float], called: set[str]) -> None:
        """`chances` are those that were given for this evidence."""
        example = evidence, called or {NO_TOOL}
        self._fit(*example, chances)
        for earlier in _dice.sample(self._examples, min(REPEATED_EXAMPLES, len(self._examples))):
            self._fit(*earlier, self.chances(earlier[0]))
        self._examples.append(example)

    def _fit(self, evidence: Evidence, called: set[str], chances: dict[str, float]) -> None:
        self._tools |= dict.fromkeys(sorted(called - self._tools.keys())[: MAX_CHOICES - len(self._tools)], 0.0)
        errors = {tool: (tool in called) / len(called) - chances.get(tool, 0.0) for tool in self._tools}
        errors = {tool: error for tool, error in errors.items() if abs(error) > LEAST_ERROR}
        for feature, strength in zip(evidence.shared, evidence.strengths, strict=True) if errors else ():
            self._update(feature, errors, strength)
        for tool in evidence.own.keys() & errors.keys():
            for feature in evidence.own[tool]:
                self._update(feature, {NO_TOOL: errors[tool]}, 1.0)
        while self._size > MAX_WEIGHTS:
            self._size -= len(self._weights.pop(next(iter(self._weights))))

    def _update(self, feature: int, errors: dict[str, float], strength: float) -> None:
        row = self._weights[feature] = self._weights.pop(feature, {})
        self._size -= len(row)
        for tool, error in errors.items():
            weight, squares = row.get(tool, (0.0, 0.0))
            squares = squares * FORGETTING + (error * strength) ** 2
            row[tool] = weight + RATE * error * strength / math.sqrt(DAMPING + squares), squares
        self._size += len(row)
