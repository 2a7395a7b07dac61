"""Runs the admission policy asynchronously.

With limits set, a decision is one transaction on the shared state: it reads what other processes use, admits calls, and
publishes what this one uses.
"""

from __future__ import annotations

import asyncio
import math
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress

from stepwise.gateway.admission.policy import AdmissionPolicy
from stepwise.gateway.admission.provider_limits import ProviderLimits, tells_limits
from stepwise.gateway.admission.shared_state import Rows, SharedState
from stepwise.gateway.admission.shares import MINUTE_S, Share
from stepwise.gateway.admission.tickets import Limits, Ticket
from stepwise.runtime import clock

# How often to decide again with no event of our own: other processes send none, and time frees room too.
SHARED_TICK_S, WAITING_TICK_S, HEARTBEAT_S = 0.02, 0.05, 1.0
ROOMY_TICK_S, ROOMY_SHARE = 0.5, 0.25  # while others think that we hold so few of the slots, they need no news soon
UNATTENDED_S = 2.0
MAX_ACCOUNTS = 4096


class AdmissionController:
    """Admits calls to one endpoint. It is used only on the gateway loop.

    `_waiters` are the queued calls, and `_giving_up` those to turn away at the next decision. `_stoppers` can pre-empt
    running calls. `_transaction` is the one in flight. `_changed` means that another is needed by the next tick, and
    `_again` that one must follow at once. `_published_calls` is how many interactive calls other processes last heard
    of, and `_published_slots` how many of any class. `_timer` brings the next decision.
    """

    def __init__(self, limits: Limits, shared_state: SharedState, group: str) -> None:
        self.policy = AdmissionPolicy(limits)
        self._shared_state, self._group, self._member = shared_state, group, uuid.uuid4().hex
        self._waiters: dict[Ticket, asyncio.Future[bool]] = {}
        self._giving_up: list[Ticket] = []
        self._stoppers: dict[Ticket, Callable[[], None]] = {}
        self._transaction: asyncio.Task[None] | None = None
        self._published_calls, self._published_at = 0, 0.0
        self._published_slots = 0
        self._changed = self._again = False
        self._timer: asyncio.TimerHandle | None = None

    async def enter(self, ticket: Ticket, most_s: float = math.inf) -> bool:
        """Wait at most `most_s` for a slot, which `leave` gives back. A free one is taken even with no time left."""
        reuses = self._has_published_slot(ticket)
        self.policy.add(ticket, clock.wall())
        if reuses:
            self._decide()
            self._changed = True  # the tick that is pending must still look for other processes
        else:
            self.reschedule()
        if ticket.started is not None:
            return True
        loop = asyncio.get_running_loop()
        admitted: asyncio.Future[bool] = loop.create_future()
        self._waiters[ticket] = admitted
        timer = loop.call_later(most_s, self._give_up, ticket) if most_s < math.inf else None
        try:
            return await admitted
        except BaseException:
            self.leave(ticket)
            raise
        finally:
            if timer:
                timer.cancel()

    def leave(self, ticket: Ticket, tokens: int | None = None) -> None:
        """End a call or withdraw it from the queue. `tokens` corrects the estimate. Leaving twice is harmless."""
        self._waiters.pop(ticket, None)
        self._stoppers.pop(ticket, None)
        self.policy.remove(ticket, clock.wall(), tokens)
        if self.policy.queue or self.policy.others:
            self.reschedule()
        elif self._shared:  # nobody is known to wait, so publishing can be left to the next call or tick
            self._changed = True
            self._schedule()

    def asked_for(self, ticket: Ticket) -> None:
        """The real run wants this early call. If it is queued it is turned away, to queue again as a real call."""
        if ticket in self._waiters:
            self._give_up(ticket)
        elif ticket.early:
            self.policy.promote(ticket)
            self.reschedule()

    def excuse(self, loop: object, own: Ticket | None) -> None:
        """Stop counting the calls of a loop that a sync call is blocking: waiting for them would deadlock."""
        for ticket in [
            each for each in (*self.policy.running, *self.policy.queue) if each.loop is loop and each is not own
        ]:
            if (admitted := self._waiters.get(ticket)) and not admitted.done():
                admitted.set_result(True)
            self.leave(ticket)

    def on_preemption(self, ticket: Ticket, stop: Callable[[], None] | None) -> None:
        """Say how to stop a call that yields, or with None that it no longer can be."""
        if stop is None:
            ticket.yields = ticket.leaving = False
            self._stoppers.pop(ticket, None)
        elif ticket.leaving:
            stop()
        else:
            self._stoppers[ticket] = stop

    def learn(self, ticket: Ticket, status: int, headers: Mapping[str, str]) -> None:
        """Take the provider's rate limits from a reply's status and headers."""
        if status != 200 or tells_limits(headers):
            provider_limits = self.policy.provider_limits
            if len(provider_limits) >= MAX_ACCOUNTS:
                del provider_limits[next(iter(provider_limits))]
            later = [
                each for each in self.policy.running if each.account == ticket.account and each.number > ticket.number
            ]
            provider_limits.setdefault(ticket.account, ProviderLimits()).learn(status, headers, later, clock.wall())

    async def refresh(self) -> None:
        """Look at the other processes, if that has not been done lately."""
        if self._shared and clock.wall() - self.policy.share.at > (
            WAITING_TICK_S if self.policy.others else HEARTBEAT_S
        ):
            self._changed = True
            await self.settle()

    async def settle(self) -> None:
        """Publish any change that other processes have not been told of."""
        if self._changed:
            self.reschedule()
        if self._transaction:
            await asyncio.shield(self._transaction)

    def reschedule(self) -> None:
        """Decide again: at once if nothing is shared, and otherwise in the next transaction."""
        if not self._shared:
            self._decide()
            self._schedule()
        elif self._transaction:
            self._changed = self._again = True
        else:
            self._transaction = asyncio.create_task(self._transact())

    def _has_published_slot(self, ticket: Ticket) -> bool:
        """Whether the call can take over a slot that we have freed and not yet published as free.

        Any other process still counts that slot as ours, so no transaction is needed.
        """
        policy, capacity = self.policy, self.policy.limits.capacity
        if ticket.deferrable or ticket.early or capacity.metered or capacity.context < math.inf:
            return False
        quiet = (self._timer or self._transaction) and not (policy.others or policy.queue)
        fresh = clock.wall() - self._published_at < HEARTBEAT_S
        return bool(quiet) and fresh and policy.share.interactive_calls < self._published_calls

    def _give_up(self, ticket: Ticket) -> None:
        self._giving_up.append(ticket)
        self.reschedule()

    @property
    def _shared(self) -> bool:
        return self._shared_state.store is not None and self.policy.limits.any

    async def _transact(self) -> None:
        try:
            await self._shared_state.update(self._group, self._member, self._decide_among, MINUTE_S)
        finally:
            self._transaction = None
            if self._again:
                self.reschedule()
            else:
                self._schedule()

    def _decide_among(self, rows: Rows) -> str:
        now, others = clock.wall(), []
        for member, text in rows.items():
            if member != self._member:
                with suppress(ValueError):
                    others.append(Share.from_json(text, now))
        self.policy.others, self._again = others, False
        self._decide()
        self._published_calls, self._published_at = self.policy.share.interactive_calls, now
        self._published_slots = self.policy.share.everyone.calls
        return self.policy.share.to_json()

    def _decide(self) -> None:
        self._changed, now = False, clock.wall()
        if self.policy.limits.any:
            self._drop_unattended(now)
        started, stopped = self.policy.admit(now)
        giving_up, self._giving_up = self._giving_up, []
        for ticket in (*started, *giving_up):
            if ticket.started is None:
                self.policy.remove(ticket, now)
            if (admitted := self._waiters.pop(ticket, None)) and not admitted.done():
                admitted.set_result(ticket.started is not None)
        for ticket in stopped:
            if stop := self._stoppers.pop(ticket, None):
                stop()

    def _drop_unattended(self, now: float) -> None:
        """Free the slots of calls whose replies nobody reads: the caller was cancelled, or is queued for another."""
        for ticket in [each for each in self.policy.running if each.attended and each.attended + UNATTENDED_S < now]:
            self.policy.remove(ticket, now)

    @property
    def _leaves_room(self) -> bool:
        """Whether what we last published keeps no other process waiting, unless that one fills most of the slots."""
        limits, capacity = self.policy.limits, self.policy.limits.capacity
        only_slots = not (capacity.metered or capacity.context < math.inf or limits.pause_background)
        return only_slots and not self.policy.others and self._published_slots <= ROOMY_SHARE * capacity.calls

    def _schedule(self) -> None:
        policy = self.policy
        if policy.others and (policy.queue or self._stoppers):
            pause_s = SHARED_TICK_S
        elif policy.queue or (self._stoppers and self._shared):
            pause_s = WAITING_TICK_S
        elif self._changed:
            pause_s = ROOMY_TICK_S if self._leaves_room else WAITING_TICK_S
        elif policy.running:
            pause_s = HEARTBEAT_S
        else:
            return
        loop = asyncio.get_running_loop()
        if self._timer and self._timer.when() > loop.time() + pause_s:
            self._timer.cancel()
            self._timer = None
        self._timer = self._timer or loop.call_later(pause_s, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._drop_unattended(clock.wall())  # also with no limits, or it would count as running for ever
        self.reschedule()
