"""A call may take over a slot that other processes still count as ours, and no other, without asking them."""

import asyncio
import math

import pytest

from stepwise.gateway.admission import controller
from stepwise.gateway.admission.controller import AdmissionController
from stepwise.gateway.admission.shared_state import SharedState
from stepwise.gateway.admission.tickets import Capacity, Limits, Ticket


class Rows(dict):
    updates = 0

    async def update(self, group, member, decide, ttl_s):
        self.updates += 1
        self[member] = decide(self)


def test_a_freed_slot_is_reused_with_no_transaction_and_is_never_given_out_twice(monkeypatch):
    monkeypatch.setattr(controller, "WAITING_TICK_S", 600)
    monkeypatch.setattr(controller, "HEARTBEAT_S", 600)
    monkeypatch.setattr("stepwise.gateway.admission.shares.SILENT_S", 600)
    rows = Rows()
    ours, theirs = (AdmissionController(Limits(Capacity(2)), SharedState(rows), "calls") for _ in range(2))
    tickets = [Ticket("interactive", math.inf, math.inf) for _ in range(5)]

    async def main():
        assert await ours.enter(tickets[0], 0)
        await ours.settle()
        ours.leave(tickets[0])
        assert await theirs.enter(tickets[1], 0) and not await theirs.enter(tickets[2], 0)
        await theirs.settle()
        before = rows.updates
        assert await ours.enter(tickets[3], 0) and rows.updates == before
        assert not await ours.enter(tickets[4], 0)

    asyncio.run(main())


def test_calls_in_a_row_do_not_each_need_a_transaction_while_the_store_is_slow_to_write(monkeypatch):
    for name in "WAITING_TICK_S", "ROOMY_TICK_S", "HEARTBEAT_S":
        monkeypatch.setattr(controller, name, 600)
    written = asyncio.Event()

    class SlowRows(Rows):
        async def update(self, *arguments):
            await super().update(*arguments)
            await written.wait()

    rows = SlowRows()
    ours = AdmissionController(Limits(Capacity(2)), SharedState(rows), "calls")

    async def main():
        for _ in range(3):
            ticket = Ticket("interactive", math.inf, math.inf)
            assert await ours.enter(ticket)
            ours.leave(ticket)
        written.set()
        await ours._transaction
        assert rows.updates == 1 and not ours._transaction
        await ours.settle()
        assert rows.updates == 2 and ours._published_calls == 0

    asyncio.run(main())


@pytest.mark.parametrize(("slots", "tick_s"), [(2, 100), (8, 200)])
def test_a_freed_slot_is_published_soon_where_slots_are_few(monkeypatch, slots, tick_s):
    for name, seconds in {"WAITING_TICK_S": 100, "ROOMY_TICK_S": 200, "HEARTBEAT_S": 600}.items():
        monkeypatch.setattr(controller, name, seconds)
    ours = AdmissionController(Limits(Capacity(slots)), SharedState(Rows()), "calls")

    async def main():
        ticket = Ticket("interactive", math.inf, math.inf)
        assert await ours.enter(ticket, 0)
        await ours.settle()
        ours.leave(ticket)
        return ours._timer.when() - asyncio.get_running_loop().time()

    assert asyncio.run(main()) == pytest.approx(tick_s, abs=40)
