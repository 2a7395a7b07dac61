"""A bounded table that learns how likely something is from the features that it has."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from itertools import islice

MAX_ROWS = 10_000
DAMPING = 0.5  # keeps the first steps short where the table was already right
FORGETTING = 0.995  # so that an old row can still move when the agent's habits change

Features = list[int]


def features(*parts: Hashable) -> Features:
    """Only hashes are kept, so a table holds no text of any conversation."""
    return [*map(hash, parts)]


def log_odds(chance: float) -> float:
    return math.log((chance + 0.002) / (1.002 - chance))


class Odds:
    """Online logistic regression, with AdaGrad's step for each row. Its guesser's lock guards it.

    A row is a feature's weight, and the sum of the squares of its errors. The rows that were updated last come last.
    """

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._rows: dict[int, tuple[float, float]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def chance(self, of: Iterable[int], prior: float) -> float:
        """`prior` is the chance before these features are known."""
        total = log_odds(prior) + sum([row[0] for row in map(self._rows.get, of) if row])
        return 1 / (1 + math.exp(min(30.0, -total)))

    def learn(self, of: Features, prior: float, *, happened: bool) -> None:
        rows, error = self._rows, happened - self.chance(of, prior)
        if abs(error) < 0.01:
            return
        for feature in of:
            weight, squares = rows.pop(feature, (0.0, 0.0))
            squares = squares * FORGETTING + error * error
            rows[feature] = weight + self._rate * error / math.sqrt(DAMPING + squares), squares
        for feature in list(islice(rows, max(0, len(rows) - MAX_ROWS))):
            del rows[feature]
