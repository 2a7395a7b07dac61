"""Prefix reuse on one llama-server. All of it runs on the serving loop.

    first call    ├── read the prompt ──┤ save ├── answer ──▶
    its siblings  ├─────────── wait ───────────┤ restore ├─ read the rest ─┤── answer ──▶

A slot cannot be saved while it writes an answer, so a long cold prompt is read by a request of its
own, and the call then finds it in place. Saving is held to a small share of the time that reading
took, unless the prefix has been seen twice.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakSet

import httpx2

from stepwise.serving.bodies import Json
from stepwise.serving.llama.api import Api, Timings
from stepwise.serving.llama.files import File
from stepwise.serving.llama.slots import Choice, Slot, choose, worth_waiting
from stepwise.serving.llama.watch import LOOK_EVERY_S, Watch
from stepwise.serving.prompts import BYTES_PER_TOKEN, Prompt
from stepwise.serving.store import Store

WORTH_SAVING = 1024  # bytes of prompt
WORTH_SHARING = 2048
SAVING_SHARE, SAVING_SHARE_IF_REPEATED = 0.03, 0.5
GRACE_S = 0.05  # a real call that is about to arrive goes before a warming one
ABANDONED_S = 2.0
UNREACHABLE = (httpx2.TransportError, ConnectionError)  # the call itself will report these

Note = tuple[str, bool, str, str | None]


@dataclass(eq=False)
class Lease:
    """One call's stay on the server."""

    api: Api
    request: Json
    prompt: Prompt
    repeated: int = 0  # how much of the prompt was in an earlier one
    slot: Slot | None = None
    reach: int = 0
    read: Timings | None = None  # of the request that read the prompt ahead of the call
    held_ms: float = 0.0
    sent: float | None = None
    notes: list[Note] = field(default_factory=list)


class Server:
    def __init__(self, root: str, store: Store, max_bytes: float) -> None:
        self._watch = Watch(store, max_bytes)
        self._calls: WeakSet[Lease] = WeakSet()
        self._waiting: set[Lease] = set()
        self._warming: Lease | None = None
        self._unclaimed: Prompt | None = None  # warmed where the server chooses slots, and not yet used
        self._recent: list[Prompt] = []
        self._changed = asyncio.Event()
        self._ms_per_byte = 0.0

    async def enter(self, lease: Lease) -> None:
        """Give the call a slot that holds as much of its prompt as can be had, or leave it to the server."""
        self._calls.add(lease)
        self._recent = [*self._recent[-15:], lease.prompt]
        try:
            async with asyncio.timeout(lease.api.timeout_s):
                await self._prepare(lease, WORTH_SHARING)
                while not lease.slot and self._warming and self._shares(lease, self._warming.prompt):
                    await self._wait(lease)
        except (*UNREACHABLE, TimeoutError):
            self._release(lease, None)
        except BaseException:
            self._release(lease, None)
            self._calls.discard(lease)
            raise
        if self._unclaimed and self._shares(lease, self._unclaimed):
            self._unclaimed = None
        lease.sent = time.monotonic()

    async def leave(self, lease: Lease, timings: Timings | None) -> None:
        self._calls.discard(lease)
        try:
            if timings and lease.slot and lease.slot.holder is lease and not lease.read:
                self._learn(lease, timings)
                with suppress(*UNREACHABLE):
                    await self._save(lease, lease.slot)
        finally:
            self._release(lease, timings)

    async def warm(self, lease: Lease) -> None:
        """Read a prompt's known beginning, once none of our calls would be slowed by it."""
        await asyncio.sleep(GRACE_S)
        while self._calls or self._warming:
            await self._wait(lease)
        self._warming = lease
        try:
            with suppress(*UNREACHABLE):
                await self._prepare(lease, WORTH_SAVING)
                # Left to itself, the server overwrites a slot that shares much with a new prompt.
                new = lease.prompt.most_shared(self._recent) * 4 < lease.prompt.size
                if self._watch.obstacle and new and not self._unclaimed:
                    self._unclaimed = lease.prompt
                    lease.read = await lease.api.prefill(lease.request, None)
        except BaseException:
            self._unclaimed = None
            raise
        finally:
            self._warming = None
            self._release(lease, lease.read)

    async def _prepare(self, lease: Lease, read_ahead_from: int) -> None:
        if lease.prompt.size < WORTH_SAVING and not self._watch.slots:
            return
        choice, file = await self._acquire(lease)
        if not (choice and (files := self._watch.files)):
            if self._watch.obstacle and lease.repeated >= WORTH_SHARING:
                lease.notes.append(("prefix.server_chooses", False, *self._watch.obstacle))
            return
        lease.reach, cold = choice.reach, lease.prompt.size - choice.reach
        if lease is self._warming and cold < read_ahead_from:
            return
        slot = lease.slot = choice.slot
        slot.holder, slot.task, slot.prompt, slot.filing = lease, None, lease.prompt, cold
        if file and choice.restore:
            if await files.restore(lease.api, file, slot.number):
                lease.notes.append(
                    ("prefix.restored", True, "A saved prefix was restored into the slot.", None)
                )
            else:
                lease.reach, cold = 0, lease.prompt.size
        if cold >= read_ahead_from:
            lease.read = await lease.api.prefill(lease.request, slot.number)
            if lease.read:
                self._learn(lease, lease.read)
                await self._save(lease, slot)
        slot.filing = None
        self._announce()

    async def _acquire(self, lease: Lease) -> tuple[Choice | None, File | None]:
        await self._watch.look(lease.api)
        while files := self._watch.files:
            self._reclaim()
            file, filed = files.best(lease.prompt)
            choice = choose(self._watch.slots, lease.prompt, filed)
            if choice and not worth_waiting(self._watch.slots, lease.prompt, choice.reach):
                return choice, file
            if not await self._wait(lease) and not any(slot.filing is not None for slot in self._watch.slots):
                await self._watch.look(lease.api)
        return None, None

    def _reclaim(self) -> None:
        """Free the slots of calls whose replies were never read or closed, once the server is done."""
        for slot in self._watch.idle:
            sent = slot.holder.sent if isinstance(slot.holder, Lease) else None
            if sent and slot.filing is None and sent + ABANDONED_S < self._watch.looked:
                slot.holder, slot.used = None, time.monotonic()

    def _learn(self, lease: Lease, timings: Timings) -> None:
        total = timings.evaluated + timings.cached
        if timings.evaluated * BYTES_PER_TOKEN >= WORTH_SAVING:
            self._ms_per_byte = timings.prefill_ms / timings.evaluated * total / lease.prompt.size
        if lease.reach >= WORTH_SHARING and timings.cached < 16 and total * BYTES_PER_TOKEN >= WORTH_SHARING:
            reason = "The server read a prefix again that was in its slot, so it chooses slots itself."
            self._watch.stand_back(reason, "If the model has sliding-window attention, add: --swa-full")

    async def _save(self, lease: Lease, slot: Slot) -> None:
        if not (files := self._watch.files):
            return
        _, filed = files.best(lease.prompt)
        unsaved = lease.prompt.size - filed
        awaited = any(worth_waiting([slot], other.prompt, filed) for other in self._waiting)
        share = SAVING_SHARE_IF_REPEATED if lease.repeated - filed >= WORTH_SAVING else SAVING_SHARE
        cheap = (
            not self._ms_per_byte or files.estimate(lease.prompt)[1] <= share * unsaved * self._ms_per_byte
        )
        if awaited or (unsaved >= WORTH_SAVING and cheap):
            slot.filing = 0
            if not await files.save(lease.api, lease.prompt, slot.number):
                slot.prompt, lease.reach = Prompt(), 0

    def _release(self, lease: Lease, timings: Timings | None) -> None:
        slot, lease.slot = lease.slot, None
        if slot and slot.holder is lease:
            slot.holder, slot.filing, slot.used = None, None, time.monotonic()
            slot.answer_size = timings.generated * BYTES_PER_TOKEN if timings else 0
            if not (timings or lease.read):
                slot.prompt = Prompt()
        self._announce()

    def _shares(self, lease: Lease, prompt: Prompt) -> bool:
        return lease.prompt.shared(prompt) * 2 >= prompt.size

    async def _wait(self, lease: Lease) -> bool:
        """Wait for any change, or for the time to look again. Returns whether there was a change."""
        changed, began = self._changed, time.monotonic()
        self._waiting.add(lease)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY_S):
                    await changed.wait()
        finally:
            self._waiting.discard(lease)
            lease.held_ms += (time.monotonic() - began) * 1000
        return changed.is_set()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
