"""The queue for one endpoint: by rank, then by the tenant that has had the least service, then by deadline.

A run's calls share its deadline, so a run that has begun goes before those that came later.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterator

from stepwise.gateway.admission.tickets import RANKS, Ticket

MAX_IDLE_TENANTS = 1024
QueueKey = tuple[int, str | None, str]


class FairQueue:
    """One list of tickets for each rank, tenant and account, sorted by deadline. It is used on the gateway loop."""

    def __init__(self) -> None:
        self.counts = [0] * RANKS  # by class rank
        self._queues: dict[QueueKey, list[Ticket]] = {}
        self._had: dict[tuple[str, str | None], float] = {}  # seconds of service, by class and tenant
        self._level: dict[str, float] = {}  # where a newcomer starts, so that no tenant saves up turns

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for tickets in self._queues.values() for ticket in tickets)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, ticket: Ticket) -> None:
        insort(self._queues.setdefault(_key_of(ticket), []), ticket, key=_order)
        self.counts[ticket.class_rank] += 1

    def remove(self, ticket: Ticket) -> None:
        tickets = self._queues.get(_key_of(ticket), [])
        index = bisect_left(tickets, _order(ticket), key=_order)
        if tickets[index : index + 1] == [ticket]:
            del tickets[index]
            self.counts[ticket.class_rank] -= 1
            if not tickets:
                del self._queues[_key_of(ticket)]

    def heads(self) -> list[Ticket]:
        return [tickets[0] for tickets in self._queues.values()]

    def first(self, eligible: Callable[[Ticket], bool]) -> Ticket | None:
        return min(filter(eligible, self.heads()), key=self._priority, default=None)

    def ahead_of(self, ticket: Ticket) -> int:
        """How many calls would go before a new one. Each other tenant gets as many turns as its own needs."""
        if not self._queues:
            return 0
        own = bisect_left(self._queues.get(_key_of(ticket), []), _order(ticket), key=_order)
        peers = (
            tickets for key, tickets in self._queues.items() if key[0] == ticket.class_rank and key != _key_of(ticket)
        )
        return sum(self.counts[: ticket.class_rank]) + own + sum(min(len(tickets), own + 1) for tickets in peers)

    def by_tenant(self) -> Counter[str | None]:
        counts: Counter[str | None] = Counter()
        for (_, tenant, _), tickets in self._queues.items():
            counts[tenant] += len(tickets)
        return counts

    def served(self, ticket: Ticket) -> None:
        """Charge a call's estimated time to its tenant, as it starts."""
        self._level[ticket.latency] = self._had_by(ticket)
        self.charge(ticket, ticket.service_s)
        if len(self._had) > MAX_IDLE_TENANTS + 2 * len(self._queues):
            waiting = {(head.latency, head.tenant) for head in self.heads()}
            self._had = {key: seconds for key, seconds in self._had.items() if key in waiting}

    def charge(self, ticket: Ticket, seconds: float) -> None:
        self._had[ticket.latency, ticket.tenant] = self._had_by(ticket) + seconds

    def _had_by(self, ticket: Ticket) -> float:
        return max(self._had.get((ticket.latency, ticket.tenant), 0.0), self._level.get(ticket.latency, 0.0))

    def _priority(self, ticket: Ticket) -> tuple[int, float, float, int]:
        return ticket.rank, 0.0 if ticket.due else self._had_by(ticket), ticket.deadline, ticket.number


def _key_of(ticket: Ticket) -> QueueKey:
    return ticket.class_rank, ticket.tenant, ticket.account


def _order(ticket: Ticket) -> tuple[float, int]:
    return ticket.deadline, ticket.number
