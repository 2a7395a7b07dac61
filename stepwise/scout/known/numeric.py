"""numpy and pandas. Their arithmetic changes nothing, but the scout does not do it: the result is unknown."""

from __future__ import annotations

from typing import Any

from stepwise.scout import knowledge, operators
from stepwise.scout.reader import Reader
from stepwise.scout.values import NotUnderstood, Unknown

_OUTSIDE = ("read_", "load", "save", "fromfile", "tofile", "dump", "memmap", "genfromtxt", "eval", "query", "plot")
_EXPORTS = {"to_dict", "to_list", "to_numpy", "to_datetime", "to_numeric", "to_timedelta", "to_frame"}
_TEXTS = {"to_string", "to_markdown", "to_json", "to_csv", "to_html"}  # without a target, they give a text

_METHODS = """
abs astype clip corr cumprod cumsum describe diff dot drop dropna ewm fillna flatten groupby head idxmax idxmin isna
max mean median min notna nunique pct_change quantile rank rename reset_index reshape rolling round set_index shift
skew sort_index sort_values std sum tail unique value_counts var
"""
knowledge.DATA_METHODS.update(_METHODS.split(), _EXPORTS, ["to_markdown"])


def _is_data(r: Reader, value: Any) -> bool:
    if type(value) is type:
        return value in (int, float, str)
    return r.heap.is_plain(value) or getattr(operators.kind_of(r, value), "__module__", "").startswith(
        ("numpy", "pandas")
    )


def _no_target(args: list[Any], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not {"buf", "path_or_buf"} & set(kwargs)


def _compute(r: Reader, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Unknown:
    name = args[0].__name__ if function.__name__ == "__call__" and args else function.__name__
    if (
        name.startswith(_OUTSIDE)
        or (name.startswith("to_") and name not in _EXPORTS and not (name in _TEXTS and _no_target(args, kwargs)))
        or "Writer" in name
        or "Store" in name
    ):
        return r.effect("effect", f"{name} uses a file or a database")
    if not all(_is_data(r, value) for value in (*args, *kwargs.values())):
        raise NotUnderstood(f"{name} with a function or an object of the user's")
    if (
        "inplace" in kwargs
        or "out" in kwargs
        or name in ("__setitem__", "__delitem__", "fill", "sort", "insert", "pop")
    ):
        r.touch_memory()
    r.risks += 1
    return Unknown(None, r.needs(args, kwargs))


knowledge.add(_compute, "numpy.*", "pandas.*")
