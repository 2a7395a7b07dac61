"""`wrap`: the same graph, with its channels marked so that its runs are noticed.

A subclass would leak its name into `get_graph()` and warnings, and `copy()` drops added attributes.
The channels survive `copy`, `with_config` and a new checkpointer.
"""

from __future__ import annotations

import copy
import difflib
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from stepwise.graph import versions
from stepwise.run import entry
from stepwise.run.marker import Marked
from stepwise.runtime import patches
from stepwise.runtime.errors import StepwiseError, warn_once
from stepwise.runtime.patches import Purpose
from stepwise.settings import options as configuration
from stepwise.settings import scopes
from stepwise.settings.options import Settings

Graph = TypeVar("Graph")


def wrap(graph: Graph, **options: Any) -> Graph:
    """The same compiled graph, which now records its runs and makes independent calls at once.

    `options` are settings, such as `speculate=True`, `gates=[...]`, `read_only=[...]` and
    `harmless=[...]`. Wrapping a wrapped graph only changes the options that are given.
    """
    if not isinstance(graph, Pregel):
        advice = (
            "Call .compile() on it first."
            if isinstance(graph, StateGraph)
            else "Pass what .compile() or create_agent() returns. The plugin stepwise-anywhere wraps other agents."
        )
        raise StepwiseError(f"wrap() takes a compiled LangGraph graph, not a {type(graph).__name__}. {advice}")
    options = (graph.channels.options if isinstance(graph.channels, Marked) else {}) | options
    settings = configuration.load(**options)
    _check_names(graph, "The gate", settings.gates, certain="gates" in options)
    if not isinstance(settings.learn, bool):
        _check_names(graph, "The `learn` entry", settings.learn, certain="learn" in options)
    _check_names(graph, "The [steps] entry", tuple(settings.steps), certain=False)
    _check_names(graph, "The route's step", tuple(settings.routed_steps), certain=False)
    wrapped = copy.copy(graph)
    wrapped.channels = Marked(graph.channels, graph.get_name(), prepare(settings), options)
    return wrapped


def prepare(settings: Settings) -> Settings:
    """Hook into LangGraph, and give the settings that the installed release allows."""
    entry.install()
    support = versions.support(settings.home)
    try:
        if support.hooks:
            from stepwise.graph import hooks  # it imports private names, which a release may have moved

            hooks.install(settings)
    except Exception as error:
        if settings.strict or isinstance(error, StepwiseError):  # a bad setting, and no fault of LangGraph's
            raise
        support = versions.Support(False, False, repr(error))
    if support.lookahead or (support.hooks and settings.mode != "on"):
        return settings
    problem = f"LangGraph {versions.installed()} does not work fully with stepwise: {support.problem}."
    fix = f"Install LangGraph {versions.TESTED[0]} to {versions.TESTED[-1]}, or check again with `stepwise doctor`."
    if support.hooks:
        warn_once("langgraph", f"{problem} Runs are traced but not sped up. {fix}")
        return settings.model_copy(update={"mode": "observe"})
    scopes.unenforceable = f"{problem} So local_only, regions and max_cost cannot be enforced. {fix}"
    warn_once("langgraph", f"{problem} Graphs run unchanged and untraced, and restricted runs are refused. {fix}")
    return settings


def _check_names(graph: Pregel[Any, Any, Any, Any], what: str, names: tuple[str, ...], *, certain: bool) -> None:
    """Report names that match no step. Unless `certain`, one may be another graph's, and gets only a warning."""
    if not names:
        return
    graphs = [graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))]
    steps = sorted({name for each in graphs for name in getattr(each, "nodes", ()) if name != "__start__"})
    for name in names:
        if any(step == name or fnmatchcase(step, name) for step in steps):
            continue
        near = difflib.get_close_matches(name, steps, n=1, cutoff=0.75)
        problem = f"{what} {name!r} names no step of {graph.name}. "
        problem += f"Did you mean {near[0]!r}?" if near else f"Its steps are: {', '.join(steps[:30])}."
        if certain or near:
            raise StepwiseError(problem)
        warn_once(f"{what} {name}", problem)


@contextmanager
def wrapping_everything() -> Iterator[None]:
    """Wrap each graph that is compiled inside the block."""
    from langgraph.func import entrypoint

    def wrapping(original: Any) -> Any:
        return functools.wraps(original)(lambda *args, **kwargs: wrap(original(*args, **kwargs)))

    configuration.load()  # a bad setting is our error, not one in the middle of the user's script
    with (
        patches.temporary(StateGraph, "compile", wrapping(StateGraph.compile), Purpose.COMMANDS),
        patches.temporary(entrypoint, "__call__", wrapping(entrypoint.__call__), Purpose.COMMANDS),
    ):
        yield
