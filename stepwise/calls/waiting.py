"""Lets a policy be written once, as a coroutine, for sync and async callers.

Under `SYNC` nothing ever suspends, so `finish` runs the coroutine to its end in one go.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
END: Any = object()


class Sync:
    is_async = False

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """What a function of the caller's own sort would return: the result, or something to await."""
        return finish(coroutine)

    async def wait(self, future: Future[Any]) -> None:
        future.result()

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    async def compute(self, function: Callable[[], None]) -> None:
        """Run work that may block."""
        function()

    async def next(self, iterator: Any) -> Any:
        return next(iterator, END)

    async def close(self, iterator: Any) -> None:
        if hasattr(iterator, "close"):
            iterator.close()


class Async(Sync):
    is_async = True

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine

    async def wait(self, future: Future[Any]) -> None:
        if not future.done():
            await asyncio.shield(asyncio.wrap_future(future))  # other callers wait on it too

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args)
        return await result if inspect.isawaitable(result) else result

    async def compute(self, function: Callable[[], None]) -> None:
        await asyncio.shield(asyncio.wrap_future(in_thread(function)))

    async def next(self, iterator: Any) -> Any:
        return await anext(iterator, END)

    async def close(self, iterator: Any) -> None:
        if hasattr(iterator, "aclose"):
            await iterator.aclose()


SYNC, ASYNC = Sync(), Async()


def blocks_a_loop(io: Sync) -> bool:
    """A sync call inside an async step: while it waits, no async call on that loop moves."""
    return not io.is_async and asyncio._get_running_loop() is not None


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a synchronous policy suspended")


def in_thread(function: Callable[[], Any]) -> Future[None]:
    """A thread of its own: a pool, the loop's included, may be full of steps that wait for this work."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="stepwise", daemon=True).start()
    return future
