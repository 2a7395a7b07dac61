"""Decides, for the whole process, which runs may spend CPU on calling ahead.

Everything shares one GIL, so CPU that we spend is latency for every other run. The governor estimates the *load*: the
share of the process's CPU that the runs now in progress would need if none called ahead. The process has one core, or
what the system gives it of one. In a queue at that load, a millisecond of extra work adds about 1 / (1 - load)²
milliseconds of waiting in all. A graph keeps its look-ahead while it saves more than that, so the least useful is shed
first. It loses it in any case where the runs in progress could no longer end sooner, since calling ahead would raise
the load to the whole CPU, and from `SATURATED` on.

The load is not the measured CPU use, since calling ahead raises that by finishing runs sooner. And it lags while runs
arrive faster than they can be served. So such a *surge* sheds all look-ahead from `BUSY` on, and before that a run
with no plan waits to see where it leads: the scout's cost comes first, and its gain later.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass

from stepwise.lookahead.core_share import CoreShare
from stepwise.runtime import clock, forks

SATURATED = 0.85
SURGE_RUNS, SURGE_CORES = 5, 2.0  # the last so many runs arrived at a rate that would need so many cores
SURE_SURGE_RUNS = 10  # five come that close together by chance. Shedding a run for those only makes it the slowest
BUSY_SURGE_CORES = 1.0  # a busy process has no room for that many arrivals even if they need only this
PEAK_S = 3.0
UNHURRIED = 0.7  # below this CPU use, a run's duration is not stretched by waiting for the GIL
WINDOW_S = 0.2
TRIAL_RUNS = 8  # with room to spare, a graph keeps its look-ahead this long whatever it saves, so as to learn
OWN_SHARE = 0.75  # of our CPU, which is spent while the run waits for answers and so does not delay that run
WHOLE_COST = 2  # of calling ahead on a busy process, over the predictors' own CPU: keys, copies, more connections
NEGLIGIBLE_S = 0.025  # on an idle process, this much CPU in a run is not worth saving
YIELD_TO_RUN_S, YIELD_TO_PASS_S = 0.003, 0.025
BUSY = 0.5  # the load at which no CPU is negligible


@dataclass
class Costs:
    """Running averages for one graph. The governor's lock guards them."""

    demand: float | None = None  # the share of a core that one plain run needs, once one was seen unhurried
    plain_cpu_s: float = 0.0  # of one run, without ours
    spent_s: float = 0.0  # the predictors' CPU, in a run that used them
    saved_s: float | None = None  # and the time that they saved
    samples: int = 0  # how many such runs there were
    span: int = 2  # about how many of them those two averages cover


@dataclass(eq=False)
class Seat:
    """One run in progress."""

    costs: Costs
    demand: float | None
    began: float
    cpu_s: float  # the process's CPU time when it began
    share_s: float  # `Governor._share_s` when it began


class Governor:
    """`_lock` guards every field. Runs on any thread call it, a few times each."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # the collector may end an abandoned run while this is held
        self.core_share = CoreShare()
        self.runs = self._unknown = 0  # in progress, and those of them whose demand is not known
        self._demand = 0.0  # of the others
        self.passes: set[object] = set()  # the scout's that are under way. It needs no lock
        self._peak = 0, 0.0  # the most runs in progress of late, and when there last were so many
        self._arrivals: deque[tuple[float, float]] = deque(maxlen=SURE_SURGE_RUNS)  # when, and plain CPU time
        self._share_s = 0.0  # the CPU time of a run that has had an equal share since the process began
        self._cpu_s = time.process_time()
        self._window, self._use = (clock.monotonic(), self._cpu_s), 0.0
        self.spent_s = self.saved_s = 0.0  # in all
        self.shed = 0  # how many runs lost their look-ahead

    def enter(self, costs: Costs) -> Seat:
        with self._lock:
            now = self._advance()
            seat = Seat(costs, costs.demand, now, self._cpu_s, self._share_s)
            self._count(seat, 1)
            most, at = self._peak
            if self.runs > most or now - at > PEAK_S:  # else it only takes the place of a run that has just ended
                self._arrivals.append((now, costs.plain_cpu_s))
                most = self.runs
            self._peak = most, now if self.runs == most else at
            return seat

    def leave(
        self, seat: Seat, *, spent_s: float, saved_s: float, predicted: bool, finished: bool, planned: bool = False
    ) -> None:
        """Learn from a run that has ended. `predicted` says that it had its look-ahead to the end."""
        with self._lock:
            took_s, costs = self._advance() - seat.began, seat.costs
            self._count(seat, -1)
            self.spent_s, self.saved_s = self.spent_s + spent_s, self.saved_s + saved_s
            if predicted:
                costs.samples += 1  # the first paid for imports and for parsing source, which no later run will
                span = min(costs.span, costs.samples)
                # A plan costs much the same each time, unless a full garbage collection falls into it.
                usual_s = min(spent_s, 2 * costs.spent_s + NEGLIGIBLE_S) if planned and costs.spent_s else spent_s
                costs.spent_s = _average(costs.spent_s or None, usual_s, span) if costs.samples > 1 else 0.0
                costs.saved_s = _average(costs.saved_s, saved_s, span)
            if finished and took_s > 0:
                cpu_s = max(0.0, self._share_s - seat.share_s - spent_s)
                costs.plain_cpu_s, demand = _average(costs.plain_cpu_s or None, cpu_s), cpu_s / (took_s + saved_s)
                if (self._cpu_s - seat.cpu_s) / took_s < UNHURRIED * self.core_share.value:
                    costs.demand = _average(costs.demand, demand)
                elif costs.demand is not None:  # waiting for the GIL can only have made it look lower
                    costs.demand = max(costs.demand, _average(costs.demand, demand))

    def load(self) -> float:
        with self._lock:
            if self._unknown < SURGE_RUNS:  # the CPU use of a process's first few runs is mostly imports and analysis
                return self._demand / self.core_share.value
            self._advance()
            return (self._demand + self._use * self._unknown / self.runs) / self.core_share.value

    def give_way(self) -> None:
        """Called every few milliseconds by work that no run waits for, to leave the GIL to runs and their passes."""
        time.sleep(YIELD_TO_PASS_S if self.passes else YIELD_TO_RUN_S if self.runs else 0)

    def saturated(self) -> bool:
        return self.runs > 1 and self.load() >= SATURATED

    def surging(self, runs: int = SURGE_RUNS, cores: float = SURGE_CORES) -> bool:
        with self._lock:
            if min(self.runs, len(self._arrivals)) < runs:
                return False
            (since, _), *later = list(self._arrivals)[-runs:]
            needed_s = sum(cpu_s for _, cpu_s in later) / self.core_share.value
            return needed_s > cores * (clock.monotonic() - since)

    def allows(self, costs: Costs, *, probing: bool, late: bool = False) -> bool:
        """Whether a graph's look-ahead is worth its CPU now. A probe, made to measure that, needs only some room.

        So does a run that is `late`, having waited for a surge to end, since less is left for it to gain.
        """
        load = self.load() if self.runs > 1 else 0.0  # one run alone delays no other
        if load >= BUSY and (late or self.surging(SURE_SURGE_RUNS, BUSY_SURGE_CORES)):
            return False
        probing |= costs.samples < TRIAL_RUNS * costs.span / 2
        return load < BUSY if probing and not pays(costs, load) else pays(costs, load)

    def _count(self, seat: Seat, sign: int) -> None:
        self.runs += sign
        self._unknown += sign * (seat.demand is None)
        self._demand = self._demand + sign * (seat.demand or 0.0) if self.runs else 0.0

    def _advance(self) -> float:
        """Share out the CPU time since the last call among the runs in progress, and measure the CPU use."""
        now, cpu_s = clock.monotonic(), time.process_time()
        self._share_s += (cpu_s - self._cpu_s) / max(1, self.runs)
        self._cpu_s, (began, cpu_then) = cpu_s, self._window
        if now - began >= WINDOW_S:
            self._window, self._use = (now, cpu_s), min(1.0, (cpu_s - cpu_then) / (now - began))
        return now


def pays(costs: Costs, load: float) -> bool:
    growth = 1 + WHOLE_COST * costs.spent_s / costs.plain_cpu_s if costs.plain_cpu_s else 1.0
    if load >= SATURATED or (load >= BUSY and load * growth >= 1):
        return False
    negligible_s, payoff = NEGLIGIBLE_S * max(0.0, 1 - load / BUSY), 1 / (1 - load) ** 2 - OWN_SHARE
    return costs.saved_s is None or (costs.spent_s - negligible_s) * payoff <= costs.saved_s


def _average(before: float | None, sample: float, span: int = 2) -> float:
    return sample if before is None else (before * (span - 1) + sample) / span


GOVERNOR = Governor()
forks.in_child(GOVERNOR.reset)
