"""Runs of code that is no graph: a plain function, or another framework's agent.

Each is presented to the run as a loop with one step. LangGraph executes nothing, so the code keeps its caller's thread,
task and context, and no callback hears of it.

The scout evaluates a function like any step. It cannot follow a framework, so there the plugin taps each tool and
names whatever else of the user's may run. If that is nothing, every effect passes a tap, and reads can be merged.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from langchain_core.runnables.config import RunnableConfig, ensure_config, get_callback_manager_for_config

from stepwise.graph.tapped import TappedStep
from stepwise.graph.wiring import WIRING
from stepwise.graph.wrapper import prepare
from stepwise.run import invocations
from stepwise.run.compat import PULL, PregelNode, RunnableCallable
from stepwise.run.marker import Marked
from stepwise.run.state import Invocation
from stepwise.run.steps import Running
from stepwise.runtime.errors import StepwiseError
from stepwise.runtime.sync_async import ASYNC, SYNC, BlockingIO, finish
from stepwise.scout import calling
from stepwise.scout.evaluator import Evaluator
from stepwise.scout.values import Awaitable, NotUnderstood, Unknown
from stepwise.settings import options as configuration
from stepwise.settings import scopes
from stepwise.trace.decisions import scout as reasons

F = TypeVar("F", bound=Callable[..., Any])


class Runs:
    """The runs of one agent of another framework. `options` are those of `stepwise.wrap`."""

    def __init__(self, name: str, **options: Any) -> None:
        self._marked = _marked(name, options)

    def begin(self, hooks: Iterable[object]) -> AbstractAsyncContextManager[None]:
        """Make an `async with` block one run. `hooks` is the user's code that it may call outside any tap."""
        return _Run(self._marked, None, None, hooks)


def wrap_function(function: F, **options: Any) -> F:
    """The same function, each call of which is one run, whose calls may start early as a step's do."""
    target = inspect.unwrap(function) if callable(function) else function
    if not inspect.isroutine(function) or inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        kind = "generator" if inspect.isroutine(function) else type(function).__name__
        raise StepwiseError(f"A {kind} cannot be wrapped as a function. Wrap the function that uses it.")
    marked, is_async = _marked(function.__name__, options), inspect.iscoroutinefunction(function)
    node = _node(function, is_async=is_async)

    def plain(*args: Any, **kwargs: Any) -> Any:
        with _Run(marked, node, (args, kwargs)):
            result = function(*args, **kwargs)
        return later(result) if inspect.iscoroutine(result) else result

    async def later(coroutine: Any) -> Any:
        """An async function under a plain decorator does its work here, where the scope must still hold."""
        async with _Run(marked, None, None, [function]):
            return await coroutine

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        async with _Run(marked, node, (args, kwargs)):
            return await function(*args, **kwargs)

    wrapper = functools.wraps(function)(awaiting if is_async else plain)
    vars(wrapper)["stepwise_rule"] = _stop_before
    return cast(F, wrapper)


def _marked(name: str, options: dict[str, Any]) -> Marked:
    return Marked({}, name, prepare(configuration.load(**options)), options)


def _stop_before(r: Evaluator, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Inside another run it has options of its own, so it is analysed once it has begun."""

    def evaluate() -> Unknown:
        return r.effect(reasons.WRAPPED_FUNCTION.filled(function=function.__name__))

    return Awaitable(evaluate) if inspect.iscoroutinefunction(function) else evaluate()


def _node(function: Any, *, is_async: bool) -> PregelNode:
    """What the scout evaluates. It is never run, and taking the config keeps the scout from running it early."""

    def step(given: Any, config: RunnableConfig) -> None: ...

    bound = RunnableCallable(None, step) if is_async else RunnableCallable(step)  # type: ignore[arg-type]
    vars(step).update(__wrapped__=function, stepwise_rule=_evaluate_call)
    step.__module__ = function.__module__
    return PregelNode(channels="", triggers=[], bound=bound)


def _evaluate_call(r: Evaluator, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if type(args[0]) is Unknown:  # to a plan, since they differ from run to run
        raise NotUnderstood("arguments that are not known yet")
    positional, named = args[0]
    return calling.call(r, function, list(positional), dict(named))


class _Run:
    """A block that is one run, or a part of the run that it is in. The caller's thread or task owns it.

    `node` is what the scout evaluates, with the arguments in `given`. Without one, `hooks` is the user's untapped code.
    """

    def __init__(self, marked: Marked, node: PregelNode | None, given: Any, hooks: Iterable[object] = ()) -> None:
        self.marked, self.node, self.given, self.hooks = marked, node, given, hooks
        self.invocation: Invocation | None = None
        self.step: Running | None = None

    def __enter__(self) -> None:
        finish(self._begin(SYNC))

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        finish(self._end(SYNC, error))

    async def __aenter__(self) -> None:
        await self._begin(ASYNC)

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        await self._end(ASYNC, error)

    async def _begin(self, io: BlockingIO) -> None:
        if scopes.unenforceable:
            self.marked.check_enforceable(scopes.in_force())
            return
        self.loop = _loop(self.marked, self.node, self.given)
        invocation = self.invocation = invocations.open_invocation(self.loop, WIRING, is_async=io.is_async)
        if invocation is None:
            return
        (task,) = self.loop.tasks.values()
        try:
            if self.node:
                invocations.begin_superstep(invocation, self.loop)
                if invocation.pause:
                    await asyncio.shield(invocation.pause)
            self.step = Running(
                invocations.step_for(invocation, task) if self.node else TappedStep(invocation, task, self.hooks)
            )
        except BaseException as error:
            await self._end(io, error)
            raise
        self.step.__enter__()

    async def _end(self, io: BlockingIO, error: BaseException | None) -> None:
        if self.step:
            self.step.__exit__(None, error, None)
        if self.invocation:
            invocations.stop(self.invocation)
            await invocations.close(io, self.invocation, self.loop, error)


def _loop(marked: Marked, node: PregelNode | None, given: Any) -> Any:
    """A stand-in for LangGraph's loop, with the attributes that an invocation uses."""
    name, config = marked.name, ensure_config()
    task = SimpleNamespace(
        id=name, name=name, path=(PULL, name), input=given, writes=(), retry_policy=(), triggers=(), config={}
    )
    return SimpleNamespace(
        nodes={name: node} if node else {}, tasks={name: task}, specs=marked, channels={}, input=given,
        output=None, output_keys=(), status="done", config=config | {"run_name": None},
        manager=get_callback_manager_for_config(config), cache=None, interrupt_before=(), interrupt_after=(),
        step=0, stop=1, control=None,
    )  # fmt: skip
