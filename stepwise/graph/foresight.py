"""One pass of the scout over a run: from the steps that are running, as far as it can see."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stepwise.calls.table import Entry
from stepwise.graph import walking
from stepwise.graph.parts import Part
from stepwise.graph.reading import Enough, RunReader
from stepwise.scout.findings import Foreseen, Obstacle
from stepwise.scout.values import Needs, OverBudget, Raised, Unknown

if TYPE_CHECKING:
    from stepwise.graph.run import Run

MAX_REMEMBERED = 4096


# Every belief about a step that has not begun passes through these three, so that tests can corrupt it
# and show that a wrong scout changes no result.
def foreseen_input(values: dict[str, Any]) -> dict[str, Any]:
    return values


def foreseen_targets(names: list[str], known: list[str]) -> list[str]:
    return names


def foreseen_order(tasks: list[Any]) -> list[Any]:
    return tasks


@dataclass
class Outlook:
    """What a pass found."""

    calls: list[Foreseen]
    obstacles: list[Obstacle]
    waits: list[Needs]
    limit: int | None  # the smallest `max_concurrency` on the way
    reached: int  # the superstep at which it stopped
    doubtful: bool  # a pass that guesses could see further
    cut_short: bool
    guessing: bool
    previewing: bool
    promising: bool = False
    by_uid: dict[Hashable, Foreseen] = field(default_factory=dict)

    def unstarted(self) -> list[Foreseen]:
        return [
            call
            for call in self.calls
            if call.request.key and not (call.entry or call.made or call.held or call.request.declined)
        ]

    def waits_for(self, entry: Entry) -> bool:
        """Whether this answer completes what some call, branch or running step waits for."""
        if self.cut_short and len(self.unstarted()) < 32:
            return True
        self.by_uid = self.by_uid or {call.uid: call for call in self.calls}
        mine = {call.uid for call in self.calls if call.entry is entry}
        return any(not needs.isdisjoint(mine) and all(map(self._ended, needs)) for needs in self.waits)

    def _ended(self, uid: Hashable) -> bool:
        call = self.by_uid.get(uid)
        return call is None or not call.certain or (call.entry is not None and call.entry.ended)


class Foresight:
    """Reads a run again and again, keeping what has not changed."""

    def __init__(self, run: Run, *, guessing: bool = False, previewing: bool = False) -> None:
        self.run, self.guessing, self.previewing = run, guessing, previewing
        self.parts: dict[Hashable, Part] = {}
        self.pending: dict[Hashable, Unknown] = {}
        self.verdicts: dict[int, Any] = {}

    def read(self, deadline: float) -> Outlook:
        root = self.run.root
        r = RunReader(self, self.run.table, root.settings, deadline - time.thread_time())
        r.busy = self.run.scouting.busy
        r.context = {"verdicts": self.verdicts, "loop": self.run.loop}
        return self.follow(r, lambda: walking.live(r, root))

    def follow(self, r: RunReader, start: Any) -> Outlook:
        if len(self.parts) + len(self.pending) > MAX_REMEMBERED:
            self.parts, self.pending = {}, {}
        walk, cut_short = start(), False
        try:
            walk.follow()
        except (walking.Stop, Raised):
            pass
        except Enough:
            cut_short = True
        except (OverBudget, RecursionError) as problem:
            reason = (
                str(problem) if isinstance(problem, OverBudget) else "calls are nested too deeply to read"
            )
            r.obstacles.append(Obstacle("budget", reason, r.last_step, r.last_site))
        waits = [*r.waits, *(call.needs for call in r.calls if call.needs and not call.made)]
        waits += [obstacle.needs for call in r.calls if (obstacle := call.held) and obstacle.needs]
        held = any(
            call.held and call.held is call.hold.effect and not call.request.spoilt_by for call in r.calls
        )
        flags = held or r.wants_guesses, cut_short, self.guessing, self.previewing
        return Outlook(r.calls, r.obstacles, list(set(waits)), r.limit, walk.superstep, *flags)
