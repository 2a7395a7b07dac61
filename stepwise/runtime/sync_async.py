"""Lets a policy be written once, as a coroutine, for sync and async callers.

Under `SYNC` nothing ever suspends, so `finish` runs the coroutine to its end in one go.
"""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import Context
from functools import partial
from types import CoroutineType
from typing import Any, NamedTuple, TypeVar

from stepwise.runtime.threads import CALLS

T = TypeVar("T")
END: Any = object()


class Pause(NamedTuple):
    """A wait for work on another thread. `resume` is called when it ends, whether or not that work has."""

    until: Future[Any]
    limit_s: float | None
    resume: Callable[[], None]


class BlockingIO:
    is_async = False

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """What a function of the caller's own sort would return: the result, or something to await."""
        return finish(coroutine)

    async def wait(self, future: Future[Any], timeout_s: float | None = None) -> None:
        wait([future], timeout_s)

    async def sleep(self, seconds: float) -> None:
        time.sleep(max(0.0, seconds))

    def later(self, seconds: float, work: Callable[[], object]) -> None:
        """Do some work after a delay, beside the caller and in no run's context. It may raise `NoThread`."""

        def delayed() -> None:
            time.sleep(seconds)
            work()

        CALLS.submit(delayed)

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    async def pause(self, pause: Pause) -> None:
        try:
            await self.wait(pause.until, pause.limit_s)
        finally:
            pause.resume()

    async def next(self, iterator: Any) -> Any:
        return next(iterator, END)

    async def close(self, iterator: Any) -> None:
        if hasattr(iterator, "close"):
            iterator.close()


class AsyncIO(BlockingIO):
    is_async = True

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine

    async def wait(self, future: Future[Any], timeout_s: float | None = None) -> None:
        """It never cancels the future. One that ends on this loop wakes it with no system call."""
        if future.done():
            return
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        wake = partial(_wake, woken)
        future.add_done_callback(wake)
        timer = None if timeout_s is None else loop.call_later(timeout_s, wake)
        try:
            await woken
        finally:
            if timer:
                timer.cancel()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def later(self, seconds: float, work: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_later(seconds, work, context=Context())

    def call(self, function: Callable[..., Any], *args: Any) -> Coroutine[Any, Any, Any]:
        """A function's own coroutine is handed on, since a frame around it would be resumed at each of its waits."""
        result = function(*args)
        return result if type(result) is CoroutineType else _awaited(result)

    def next(self, iterator: Any) -> Any:
        return anext(iterator, END)  # with no frame of our own, which would be resumed for each token

    async def close(self, iterator: Any) -> None:
        if hasattr(iterator, "aclose"):
            await iterator.aclose()


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _wake(woken: asyncio.Future[None], _: object = None) -> None:
    if asyncio._get_running_loop() is not woken.get_loop():
        with suppress(RuntimeError):  # the loop is closed
            woken.get_loop().call_soon_threadsafe(_wake, woken)
    elif not woken.done():
        woken.set_result(None)


SYNC, ASYNC = BlockingIO(), AsyncIO()


def blocks_a_loop(io: BlockingIO) -> bool:
    """A sync call inside an async step: while it waits, no async call on that loop moves."""
    return not io.is_async and asyncio._get_running_loop() is not None


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a synchronous policy suspended")


def in_thread(function: Callable[[], Any]) -> Future[Any]:
    """Start blocking work at once. Raises `NoThread` if the system has no thread to give."""
    return CALLS.submit(function)
