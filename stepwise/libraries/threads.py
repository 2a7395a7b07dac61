"""Carries a step's run, its scope and its call stack into the threads and tasks that the step starts."""

from __future__ import annotations

import asyncio
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from types import FrameType
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableParallel, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.config import run_in_executor

from stepwise.calls import context, step_threads
from stepwise.calls.context import CallContext, active, at
from stepwise.libraries import patching
from stepwise.runtime import patches
from stepwise.runtime.patches import Purpose
from stepwise.runtime.sync_async import BlockingIO
from stepwise.scout.source import is_framework
from stepwise.settings import scopes

MAX_FRAMES = 120


def frames_above(frame: FrameType | None) -> tuple[FrameType, ...]:
    """The frames of the step that led here, innermost first."""
    frames: list[FrameType] = []
    while frame and len(frames) < MAX_FRAMES and frame.f_code.co_name not in ("run_with_retry", "_run_once"):
        frames.append(frame)
        frame = frame.f_back
    return tuple(frames)


def users_frames(frame: FrameType | None, here: CallContext) -> list[FrameType]:
    """The frames of the user's code that led here, through any tasks and threads, innermost first."""
    return [each for each in frames_above(frame) + here.frames if not is_framework(each.f_globals.get("__name__", ""))]


def _wants_frames(here: CallContext) -> bool:
    return here.step.wants_frames


async def _before_a_task(
    io: BlockingIO, here: CallContext, send: Callable[[], Any], this: Any, args: Any, kwargs: Any
) -> Any:
    """Note the step's frames, since LangChain goes on in a new task from which they cannot be reached."""
    with at(here._replace(frames=frames_above(sys._getframe(1)) + here.frames)):
        return await send()


def _carrying(here: CallContext | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with this thread's run and scope. A new thread has neither, so its calls would go unchecked."""
    values = [(scopes.current, scopes.in_force()), *((variable, variable.get()) for variable in context.carried)]

    def carried(*args: Any, **kwargs: Any) -> Any:
        tokens = [variable.set(value) for variable, value in values]
        try:
            with at(here):
                return function(*args, **kwargs)
        finally:
            for token in tokens:
                token.var.reset(token)

    return carried


def _has_something_to_carry() -> bool:
    return active() is not None or scopes.in_force() is not scopes.UNSET


def install_thread_pool() -> None:
    """Carry the run into `multiprocessing`'s pool of threads, which joblib's threading backend uses too."""
    pool = sys.modules["multiprocessing.pool"].ThreadPool

    def carrying(original: Any) -> Any:
        def submit(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
            return original(self, _carrying(active(), func) if _has_something_to_carry() else func, *args, **kwargs)

        return submit

    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patching.replace(pool, name, carrying(getattr(pool, name)), Purpose.CONTEXT)


def _carry_into_threads() -> None:
    start = threading.Thread.start

    @functools.wraps(start)
    def start_in_run(self: Any) -> None:
        # A library's threads, such as a pool's workers, go on to serve other runs.
        if _has_something_to_carry() and not is_framework(sys._getframe(1).f_globals.get("__name__", "")):
            carried = _carrying(active(), self.run)

            def run() -> None:
                del self.run  # or the thread would keep the whole run alive
                carried()

            self.run = run
        start(self)

    patches.install(threading.Thread, "start", start_in_run, Purpose.CONTEXT)


def _may_wait_for_pools(here: CallContext) -> bool:
    """Whether an async run's sync steps may block for long, in which case they must not fill the loop's executor."""
    unattended = bool(here.step.run.loop) and not here.step.run.task.attended
    return unattended and here.scope.latency != "interactive" and here.step.settings.pooling


def _wants_any_thread(frame: FrameType) -> bool:
    """Whether this is LangChain or asyncio, handing work to its loop's default executor."""
    if frame.f_code is run_in_executor.__code__:
        return not isinstance(frame.f_locals["executor_or_config"], Executor)
    return frame.f_code is asyncio.to_thread.__code__


def install() -> None:
    _carry_into_threads()
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_in_run(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        here = active()
        callers = frames_above(sys._getframe(1))[:2] if here and _may_wait_for_pools(here) else ()
        if here and any(map(_wants_any_thread, callers)) and not self._initializer:
            return step_threads.in_place_of(self).submit(functools.partial(_carrying(here, function), *args, **kwargs))
        return submit(
            self, _carrying(here, function) if here or _has_something_to_carry() else function, *args, **kwargs
        )

    patches.install(ThreadPoolExecutor, "submit", submit_in_run, Purpose.CONTEXT)
    patching.tap_with(BaseChatModel, "agenerate", _before_a_task, purpose=Purpose.CONTEXT, only_if=_wants_frames)
    for cls in (RunnableSequence, RunnableParallel, RunnableWithFallbacks):
        patching.tap_with(cls, "ainvoke", _before_a_task, purpose=Purpose.CONTEXT, only_if=_wants_frames)
