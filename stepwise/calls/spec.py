"""What a tap or a predictor knows of a call before it is made.

A `CallSpec` is plain data. Whatever differs between kinds of call, such as how to send one or copy its answer, is a
method of its `CallAdapter`. Each tap has a subclass, which holds the call's arguments.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, Protocol

from stepwise.calls.destinations import Destination
from stepwise.runtime.sync_async import BlockingIO
from stepwise.settings.scopes import Scope
from stepwise.trace.decisions.codes import Message
from stepwise.trace.model import Kind, Span
from stepwise.trace.recorder import Recorder

if TYPE_CHECKING:
    from stepwise.calls.http_request import HttpRequest


class Effect(IntEnum):
    """How far a piece of code may change what a read returns."""

    NONE = 0
    MEMORY = 1  # it stores into an object, which only a read made in this process can see
    WORLD = 2


class StreamPreview(Protocol):
    """Follows one stream, to find what is settled before it ends."""

    def feed(self, item: Any) -> Any:
        """Take the next item. Returns all that is settled if this item added to it, and otherwise None."""


class CallAdapter:
    """How to send one call, and handle its answer. The defaults suit a call that is only timed.

    The answer of a stream is the list of its items, except where a method says otherwise.
    """

    made_up_ids: tuple[str, ...] = ()  # of the tool calls in a model request that is sent on a guessed message

    beneath_taps = False  # it is a bare HTTP request, so no tap above that needs a key to take its answer

    # Sending it early

    def destinations(self) -> tuple[Destination, ...] | None:
        return None

    def sender(self, spec: CallSpec) -> Callable[[], Any] | None:
        """A function that sends the call on private copies of its arguments. None if they no longer match its key."""
        return None

    def known_prefix(self) -> HttpRequest | None:
        """A request for the messages that are known so far, with which to warm a server."""
        return None

    # Handing over its answer

    def can_share(self, answer: Any) -> bool:
        """Whether a second caller may have this answer."""
        return True

    def copy(self, answer: Any) -> Any:
        """A copy of an answer, or of one item of a stream, that its first taker's changes do not reach."""
        return copy.deepcopy(answer)

    async def replay(self, io: BlockingIO, answer: Any) -> Any:
        """Fit an answer, or one item of a stream, to a real caller who did not send the call."""
        return answer

    def view(self, answer: Any) -> Any:
        """What the user's code will get from the library, made from a copy of the answer. It is for predictors."""
        return answer

    def preview(self) -> StreamPreview | None:
        return None

    def discard(self, answer: Any) -> Any:
        """Free an early answer that nobody took. It may return something to await."""

    def mark_degraded(self, answer: Any, rung: str) -> None:
        """Say on an answer, or on a stream's first item, that a route fell back to get it."""

    # Caching it across runs, for a spec with `cached_as`

    def cache_key(self, spec: CallSpec) -> bytes | None:
        """A key that is the same in every process, or None if the call has none."""
        return spec.key

    def to_cache(self, answer: Any) -> Any:
        """What to store of an answer, or None for nothing."""
        return answer

    def from_cache(self, stored: Any) -> Any:
        return stored

    # Metering it, under `max_cost`

    def asked(self) -> tuple[Any, Mapping[str, Any]]:
        """What a model or an embedding call sends: data whose `repr` is as long as its prompt, and its parameters."""
        return "", {}

    def intercept(self, answer: Any, wrap: Callable[[Any], Any]) -> bool:
        """If the answer is an open stream, put `wrap` around its iterator of events and return True."""
        return False

    # Tracing it

    def measure(self, span: Span, answer: Any) -> None:
        """Fill in the tokens."""

    def follow(self, span: Span, answer: Any, now: Callable[[], float]) -> None:
        """Go on timing an answer that is still open, such as an SDK's stream."""

    def annotate(self, span: Span, answer: Any, recorder: Recorder) -> None:
        """Add what an audit needs to the real run's span. `answer` is None if the call failed."""

    def content(self, answer: Any) -> dict[str, Any] | None:
        """The input and the output, for a trace under `store_content`."""
        return None


NO_ADAPTER = CallAdapter()


@dataclass(slots=True)
class CallSpec:
    """One call, real or predicted. Its tap builds it whole. Only the fields under "Settled later" change after that.

    Its adapter may be dropped once the step that made the call has ended.
    """

    kind: Kind
    name: str
    adapter: CallAdapter = NO_ADAPTER
    _: KW_ONLY

    # What it asks
    key: bytes | None = None  # None: it is traced, but cannot go early or be merged
    key_omitted: bool = False  # it could have a key and destinations, but its run has no predictor to use them
    likeness: Hashable = None  # equal for reads that look alike. It finds repeats, and never decides an answer
    streamed: bool = False  # the call returns an iterator
    transparent: bool = False  # it is the user's code, and the calls inside it are calls in their own right
    declared: bool = False  # the user declared it `read_only`
    tokens: int = 0  # a rough count of what it sends, for the budget on guesses
    has_prefix: bool = False  # its adapter has a `known_prefix`

    # Where it goes
    host: str | None = None
    provider: str | None = None
    client: Any = None  # of a model call, which a route may send elsewhere
    destinations: tuple[Destination, ...] | None = None  # None: not known. Empty: it stays in this process
    has_cookies: bool = False

    # Who may have its answer
    invalidated_by: Effect = Effect.NONE  # the weakest effect that makes an earlier answer stale; NONE for never
    resources: tuple[Hashable, ...] = ()  # the hosts and stores that it reads, where a write makes its answer stale
    position: Hashable = None  # where a read stands in its retriever's call. Reads merge only if this is equal too
    cached_as: Literal["retrieval", "embedding"] | None = None  # its kind in the cache across runs

    # Settled later
    shared: bool = False  # equal requests may share one answer. The real run clears it where they may not
    is_async: bool = False  # for a real call, set when it is looked up
    whole: bool | None = None  # whether the code reads an HTTP reply whole, and not in parts. The scout may find out
    pooled: bool = False  # the launcher found that it may wait for long, in a pool or for a cheaper time
    step_patterns: frozenset[str] = frozenset()  # its scope's. They choose its route, so an answer must have the same
    declined: Message | None = None  # why a predictor found it unfit to go early

    @property
    def sent_in_order(self) -> bool:
        """Whether its run's `SendOrder` applies to sending it."""
        return self.kind == "model" and not (self.is_async or self.pooled)

    def made_in(self, scope: Scope) -> None:
        """Note which routes by step apply to the call, if it may ask a model."""
        if self.kind == "model" or self.transparent:
            self.step_patterns = scope.step_patterns
