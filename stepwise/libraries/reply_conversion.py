"""Converts a reply of OpenAI's to LangChain's message on the event loop, where that is known to be quick.

`ChatOpenAI` hands the conversion to a thread, because pydantic loads files the first time that it dumps a class. After
that it only computes, and the trip to a thread and back costs more than the work, and waits twice for a busy GIL.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from stepwise.calls.context import active
from stepwise.libraries import patching
from stepwise.runtime.patches import Purpose

MODULE = "langchain_openai.chat_models.base"
QUICK_S = 0.002

# By a reply's class, whether the last conversion was quick. Any thread uses it with no lock.
_was_quick: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def _is_langchains_own(function: Any) -> bool:
    """A subclass of the app's, or a mock, may block."""
    if type(function) is not MethodType or function.__name__ != "_create_chat_result":
        return False
    return all(each.__module__.startswith("langchain_openai.") for each in (function, type(function.__self__)))


def _timed(convert: Callable[..., Any], reply: Any, *args: Any) -> Any:
    began = time.thread_time()
    result = convert(reply, *args)
    _was_quick[type(reply)] = time.thread_time() - began < QUICK_S
    return result


def install() -> None:
    module: Any = sys.modules[MODULE]
    original = module.run_in_executor

    async def run_in_executor(executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        here = active()
        if not (here and here.step.settings.mode == "on" and args and not kwargs and _is_langchains_own(function)):
            return await original(executor, function, *args, **kwargs)
        if _was_quick.get(type(args[0])):
            return _timed(function, *args)
        return await original(executor, partial(_timed, function), *args)

    patching.replace(module, "run_in_executor", run_in_executor, Purpose.SPEED)
