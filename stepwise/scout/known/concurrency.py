"""Sleeping, tasks, thread pools and locks. Work that the real run does at once is read one part after another."""

from __future__ import annotations

import contextvars
from functools import partial
from typing import Any

from stepwise import scopes
from stepwise.calls.request import Effect
from stepwise.scout import calling, containers, iteration
from stepwise.scout.findings import Limit
from stepwise.scout.knowledge import add, knows
from stepwise.scout.known.surroundings import variables_of
from stepwise.scout.reader import Reader
from stepwise.scout.values import Awaitable, Builtin, Context, Facade, Raised, Unknown


@knows("time.sleep")
def sleep(r: Reader, seconds: Any, /) -> None:
    if r.on_error_path or r.handling or (type(seconds) in (int, float) and not seconds):
        return
    if r.busy and not r.trusted:
        inside = r.users_function()
        fix = f'stepwise.wrap(graph, harmless=["{inside}"])  # if no call depends on the pause'
        r.block("sleep", "a sleep may be waiting for the world to change", fix=inside and fix)
        r.count(Effect.WORLD)
    r.found.sleeps = r.behind = True


@knows("asyncio.tasks.sleep")
def _async_sleep(r: Reader, delay: Any, result: Any = None) -> Awaitable:
    return Awaitable(lambda: (sleep(r, delay), result)[1])


class Future(Facade):
    """Work that has been read already. Its exception comes out where its result is asked for."""

    def __init__(self, r: Reader, work: Any, owner: Any = None, calls: int | None = None) -> None:
        self.error: Raised | None = None
        self.value: Any = None
        start, first = r.heap.snapshot(), len(r.found.calls)
        try:
            with r.beside(owner, calls):
                self.value = work()
        except Raised as raised:
            self.error = raised.with_traceback(None)
        self.calls = r.found.calls[first:]
        # Work beside it may see its stores or not.
        r.heap.merge([(None, start), (None, r.heap.snapshot())], frozenset(call.uid for call in self.calls))

    def do_cancel(self, r: Reader, *args: Any) -> Unknown:
        for call in self.calls:
            call.held = call.held or r.doubt(Unknown())._replace(reason="its task may be cancelled", fix=None)
        return Unknown(bool)

    def do_result(self, r: Reader, timeout: Any = None) -> Any:
        r.behind |= r.behind_beside
        if self.error:
            raise self.error
        return self.value

    def do_exception(self, r: Reader, timeout: Any = None) -> Any:
        return self.error and self.error.error

    def do_await(self, r: Reader) -> Any:
        return self.do_result(r)


@knows("asyncio.tasks.create_task", "asyncio.tasks.ensure_future")
def _task(r: Reader, coroutine: Any, **options: Any) -> Future:
    return Future(r, partial(calling.awaited, r, coroutine))


@knows("asyncio.tasks.gather")
def _gather(r: Reader, *coroutines: Any, return_exceptions: bool = False) -> Awaitable:
    futures = [_task(r, coroutine) for coroutine in coroutines]

    def results() -> Any:
        return r.heap.new([f.error.error if f.error and return_exceptions else f.do_result(r) for f in futures])

    return Awaitable(results)


knows("asyncio.tasks.wait_for", "asyncio.tasks.shield")(lambda r, work, timeout=None: work)
knows("asyncio.timeouts.timeout")(lambda r, delay: Context())


def _in_any_order(r: Reader, futures: Any, timeout: Any = None) -> Any:
    elements = iteration.items(r, futures)
    return r.heap.blurred(elements, r.needs(elements))


knows("concurrent.futures._base.as_completed")(_in_any_order)


@knows("asyncio.tasks.as_completed")
def _as_completed(r: Reader, coroutines: Any, timeout: Any = None) -> Any:
    return _in_any_order(r, calling.call(r, map, [Builtin(_task), coroutines], {}))


@knows("concurrent.futures._base.wait")
def _wait(r: Reader, futures: Any) -> Any:
    return _in_any_order(r, futures), r.heap.new(set())


@knows("asyncio.tasks.wait")
def _async_wait(r: Reader, futures: Any) -> Awaitable:
    return Awaitable(partial(_wait, r, futures))


@knows("asyncio.runners.run")
def _run(r: Reader, coroutine: Any, /) -> Any:
    """Its loop does not exist yet, so no early call can be made on it."""
    with r.using(own_loop=True):
        return calling.awaited(r, coroutine)


@knows("asyncio.threads.to_thread")
def _to_thread(r: Reader, function: Any, /, *args: Any, **kwargs: Any) -> Awaitable:
    return Awaitable(partial(calling.call, r, function, list(args), kwargs))


class Pool(Context):
    def __init__(self, workers: Any = None, *, keeps_context: bool = False) -> None:
        super().__init__()
        self.workers = workers if type(workers) is int else None
        self.keeps_context = keeps_context

    def do_submit(self, r: Reader, function: Any, /, *args: Any, **kwargs: Any) -> Future:
        # A plain pool's threads start without the run's config, and with no context variable but our scope.
        bare = contextvars.Context()
        if (scope := variables_of(r).get(scopes.current)) is not None:
            bare.run(scopes.current.set, scope)
        context = r.context if self.keeps_context else r.context | {"variables": bare, "config": None}
        with r.using(context=dict(context)):
            return Future(r, partial(calling.call, r, function, list(args), kwargs), self, self.workers)

    def do_map(self, r: Reader, function: Any, *iterables: Any, timeout: Any = None) -> Any:
        submit = Builtin(lambda r, *args: self.do_submit(r, function, *args))
        futures = containers.build(r, list, calling.call(r, map, [submit, *iterables], {}))
        return calling.call(r, map, [Builtin(lambda r, future: calling.method(r, future, "result")), futures], {})

    def do_shutdown(self, r: Reader, wait: Any = True, cancel_futures: Any = False) -> None:
        return None


knows("concurrent.futures.thread.ThreadPoolExecutor")(
    lambda r, max_workers=None, thread_name_prefix="": Pool(max_workers)
)


def _shared_pool(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Its size bounds the calls of other runs too, so none of them goes early."""
    with r.using(limits=(*r.limits, Limit(id(args[0]), 0))):
        return calling.method(r, Pool(), function.__name__, *args[1:], **kwargs)


add(
    _shared_pool,
    "concurrent.futures.thread.ThreadPoolExecutor.submit",
    "concurrent.futures._base.Executor.map",
)


class _Loop(Facade):
    def do_run_in_executor(self, r: Reader, executor: Any, function: Any, *args: Any) -> Any:
        return (executor if isinstance(executor, Pool) else Pool()).do_submit(r, function, *args)

    def do_create_task(self, r: Reader, coroutine: Any, **options: Any) -> Future:
        return Future(r, partial(calling.awaited, r, coroutine))

    def do_time(self, r: Reader) -> Unknown:
        return Unknown(float)


class _Group(Context, _Loop):
    """`asyncio.TaskGroup`."""


knows("_asyncio.get_running_loop", "_asyncio.get_event_loop")(lambda r: _Loop())
knows("asyncio.taskgroups.TaskGroup")(lambda r: _Group())


class _Semaphore(Context):
    """One that the step made for itself, so the scout can honour its bound."""

    def __init__(self, calls: Any = 1) -> None:
        super().__init__(None)
        self.limit = Limit(self, calls if type(calls) is int else 0)

    def do_enter(self, reader: Reader) -> None:
        reader.limits = (*reader.limits, self.limit)


knows(*(f"{module}.{name}" for module in ("threading", "asyncio.locks") for name in ("Semaphore", "BoundedSemaphore")))(
    lambda r, value=1: _Semaphore(value)
)
knows("_thread.allocate_lock", "_thread.lock", "threading.RLock", "asyncio.locks.Lock")(lambda r: _Semaphore())


def _shared_lock(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Other runs may hold it too, so no call inside goes early. What comes after it may."""
    if "exit" not in function.__name__:
        r.limits = (*r.limits, Limit(id(args[0]), 0))
    return Awaitable(lambda: None) if function.__name__.startswith("__a") else None


add(_shared_lock, *(f"_thread.{cls}.__{name}__" for cls in ("lock", "RLock") for name in ("enter", "exit")))
add(
    _shared_lock,
    "threading.Semaphore.acquire",
    "threading.Semaphore.__exit__",
    "asyncio.locks._ContextManagerMixin.*",
)
