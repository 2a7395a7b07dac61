"""Which calls may be held, with which others, and for how long. Pools and durable jobs share it."""

from __future__ import annotations

import importlib.util
import json
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from stepwise.calls.keys import key_of
from stepwise.calls.relay import Line, Request
from stepwise.errors import StepwiseError
from stepwise.libraries.chat_models import acts
from stepwise.pooling import times
from stepwise.pooling.batches import Account
from stepwise.scopes import Scope, seconds
from stepwise.sections.pools import WINDOWS, Pool
from stepwise.serving.bodies import Json
from stepwise.serving.dispatch import Destination, destination
from stepwise.serving.targets import PROVIDERS
from stepwise.settings import Settings

NO_BATCH_API = "its endpoint has no batch API"
_NOT_IN_A_BATCH = ("stream", "stream_options", "service_tier")
_ORDINARY_TIERS = (None, "auto")


class Limits(NamedTuple):
    """The size of a call or a pool, or the most that a pool holds."""

    calls: int
    tokens: int
    bytes: int


# OpenAI takes 2,048 texts and 300,000 tokens in a request, and tokens are estimated here.
EMBEDDINGS = Limits(2048, 200_000, 8_000_000)
# The smaller of the providers' limits is 50,000 requests in 200 MB. A batch is built in memory.
BATCHES = Limits(50_000, 1_000_000_000, 100_000_000)


@dataclass(frozen=True, slots=True)
class Ask:
    """A call, and how long its answer can wait."""

    request: Request
    body: Json = field(repr=False)
    scope: Scope
    pool: Pool
    within_s: float
    deadline: float
    own_way: bool  # its client has a certificate, proxy or socket of its own

    @classmethod
    def of(cls, settings: Settings, request: Request, line: Line) -> Ask:
        try:
            body = json.loads(request.body)
        except (ValueError, RecursionError):
            body = None
        body, scope, within_s = body if isinstance(body, dict) else {}, line.scope, settings.within_s(line.scope)
        return cls(request, body, scope, pool_of(settings, scope), within_s, line.task.began + within_s, line.own_way)

    @property
    def cancel_at(self) -> float:
        return times.cancel_at(self.deadline, self.within_s)

    @property
    def give_up_at(self) -> float:
        return times.give_up_at(self.deadline, self.within_s)

    @property
    def terms(self) -> tuple[Any, ...]:
        """Calls that differ in these never share a pool."""
        scope = self.scope
        return scope.tenant, scope.local_only, scope.regions and sorted(scope.regions), scope.pin, scope.latency


@dataclass(frozen=True, slots=True)
class Batchable:
    """A call as an item of a provider's batch. Calls with equal keys may share one."""

    destination: Destination
    account: Account
    body: Json = field(repr=False)
    key: str


def pool_of(settings: Settings, scope: Scope) -> Pool:
    return settings.pools.get(scope.latency) or _plain_pool()


@cache
def _plain_pool() -> Pool:
    return Pool()


def limits(settings: Settings, scope: Scope, *, batched: bool) -> Limits:
    pool, most = pool_of(settings, scope), BATCHES if batched else EMBEDDINGS
    own = pool.max_calls, pool.max_tokens, pool.max_bytes
    return Limits(*(min(limit, given or limit) for limit, given in zip(most, own, strict=True)))


def off_peak_at(ask: Ask, *, batched: bool) -> float | None:
    """The start of the off-peak period, if that is still to come and the call can wait for it."""
    pool, now = ask.pool, time.time()
    if not (pool.off_peak and pool.time_zone):
        return None
    start = times.next_off_peak(now, pool.off_peak, pool.time_zone)
    return start if now < start <= ask.cancel_at - batched * seconds(pool.batch_needs) else None


def goes_at(settings: Settings, ask: Ask, *, batched: bool) -> float:
    """When a pool that holds this call must go, unless it fills first."""
    window_s = seconds(pool_of(settings, ask.scope).window or WINDOWS[ask.scope.latency])
    return off_peak_at(ask, batched=batched) or times.window_ends(time.time(), window_s, ask.deadline)


def batchable(settings: Settings, ask: Ask) -> Batchable | str:
    """The call as an item, or why it cannot be one."""
    found = _destination(settings, ask)
    if not (found and ask.pool.batch and settings.pooling and _has_batches(found)):
        return NO_BATCH_API
    account = Account.of(found.target)
    if reason := _not_for_a_batch(ask, found):
        return reason
    if not _installed(account.sdk):
        return f"its batch API needs the {account.sdk} package, which is not installed"
    body = {name: value for name, value in found.body.items() if name not in _NOT_IN_A_BATCH}
    return Batchable(found, account, body, key_of(account.digest, body["model"], ask.terms).hex())


def takes_flex(settings: Settings, ask: Ask) -> bool:
    if not any(endpoint.flex for endpoint in settings.endpoints.values()):
        return False
    found = _destination(settings, ask)
    offered = found and found.target.endpoint.flex and found.target.endpoint.kind == "openai"
    # The tier is named in the caller's request, so it would be lost in translation.
    if not (found and offered and found.form == found.target.form != "messages"):
        return False
    free = ask.body.get("service_tier") in _ORDINARY_TIERS and not acts(ask.body)
    return free and ask.cancel_at - time.time() >= seconds(ask.pool.flex_needs)


def _destination(settings: Settings, ask: Ask) -> Destination | None:
    if ask.scope.latency == "interactive" or settings.mode != "on" or not isinstance(ask.body.get("model"), str):
        return None
    try:
        return destination(settings, ask.request, ask.scope)
    except StepwiseError:  # serving refuses it, in its own words
        return None


def _has_batches(found: Destination) -> bool:
    target = found.target
    if target.endpoint.kind != ("anthropic" if target.form == "messages" else "openai"):
        return False
    return target.url.startswith(tuple(PROVIDERS)) if target.endpoint.batch is None else target.endpoint.batch


def _not_for_a_batch(ask: Ask, found: Destination) -> str | None:
    body = found.body
    if ask.cancel_at - time.time() < seconds(ask.pool.batch_needs):
        return f"its deadline leaves less than {ask.pool.batch_needs} for one"
    if ask.scope.pin:
        return "a batch cannot be held to one model version"
    if ask.own_way and not found.target.name:
        return "its client has a certificate, proxy or socket of its own"
    if acting := acts(body):
        return f"it names {acting}, so it could not safely be sent again"
    if body.get("service_tier") not in _ORDINARY_TIERS or body.get("speed") or body.get("background"):
        return "it chooses its own tier"
    return "it only warms a cache" if body.get("max_tokens") == 0 else None


@cache
def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
