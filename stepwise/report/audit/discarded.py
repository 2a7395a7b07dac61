"""Finds model calls whose answer the code throws away, inside a step that is otherwise needed.

A trace holds no values, so this looks at the line that made the call. It reports only what is certain:

    llm.invoke(prompt)              # a statement of its own
    notes = llm.invoke(prompt)      # or a local that nothing reads

The receiver must be shown to be a bare chat model, since a chain or a wrapper may itself use the answer. A call in a
`try` may be a probe, and a streamed one has reached the caller. A file that was edited after the run proves nothing.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from stepwise.plugins import Finding
from stepwise.report.audit.graph_runs import GraphRuns, Occurrence, steps_of

MAX_SOURCE_BYTES = 1_000_000
MAX_IMPORTS = 3  # that are followed to where a model is built
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_TEXT_METHODS = ("format", "join", "get", "strip", "lower", "upper", "replace")
_SAME_MODEL = ("bind", "bind_tools", "with_retry")


class _Source(NamedTuple):
    path: Path
    tree: ast.Module


def unused_answers(audited: GraphRuns) -> Iterator[Finding]:
    def is_discarded(calls: list[Occurrence]) -> bool:
        file, _, line = (calls[0].span.site or "").rpartition(":")
        return line.isdigit() and _discards(Path(file), int(line), min(call.run.trace.started_at for call in calls))

    # A step that gives nothing at all is `nobody-waits`.
    sites = (
        calls
        for calls in ([] if audited.inferred else audited.sites)
        if calls[0].location.path not in audited.guards
        and all(call.span.first_token_ms is None and call.location.outermost is call.node for call in calls)
        and any(call.location.step.span.gave in (None, "state") for call in calls)
    )
    for calls in audited.largest(filter(is_discarded, sites)):
        saving_ms, saving_usd = audited.removed(calls)
        yield Finding(
            code="unused-answer",
            layer="steps",
            message=f"A model's answer is thrown away in {steps_of(calls)}.",
            evidence=f"The call was made in {audited.share_of_runs(calls)}, and its line keeps nothing that is read.",
            fix="Unless the call is there to warm a cache, or to fail when the model refuses, remove it.",
            step=calls[0].location.path,
            site=calls[0].site,
            saving_ms=saving_ms,
            saving_usd=saving_usd,
        )


def _source(path: Path, ran_at: float) -> _Source | None:
    try:
        status = path.stat()
        usable = path.suffix == ".py" and path.is_file() and status.st_size <= MAX_SOURCE_BYTES
        return _parsed(path, status.st_mtime_ns) if usable and status.st_mtime <= ran_at else None
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


@lru_cache(maxsize=64)
def _parsed(path: Path, version: int) -> _Source:
    return _Source(path, ast.parse(path.read_bytes()))


def _discards(path: Path, line: int, ran_at: float) -> bool:
    if (source := _source(path, ran_at)) is None:
        return False
    here = [node for node in ast.walk(source.tree) if _covers(node, line)]  # the outermost first
    functions = [node for node in here if isinstance(node, _Function)]
    if not functions or any(isinstance(node, ast.Try | ast.TryStar) for node in here):
        return False
    match [node for node in here if isinstance(node, ast.stmt)][-1]:
        case ast.Expr(value):
            pass
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if not _is_read(
            name, functions[-1]
        ):
            pass
        case _:
            return False
    value = value.value if isinstance(value, ast.Attribute) else value  # such as `.content`
    match value.value if isinstance(value, ast.Await) else value:
        case ast.Call(ast.Attribute(model, "invoke" | "ainvoke"), [prompt], []) as call:
            others = {node for node in (*here, *ast.walk(prompt)) if isinstance(node, ast.Call)}
            alone = all(map(_only_builds_text, others - {call, *ast.walk(model)}))
            return alone and _is_bare_model(model, source, ran_at, MAX_IMPORTS)
    return False


def _covers(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.expr) and node.lineno <= line <= (node.end_lineno or 0)


def _is_read(name: str, function: ast.AST) -> bool:
    return any(
        name in node.names
        if isinstance(node, ast.Global | ast.Nonlocal)
        else isinstance(node, ast.Name)
        and isinstance(node.ctx, ast.Load)
        and node.id in (name, "locals", "vars", "eval", "exec")
        for node in ast.walk(function)
    )


def _only_builds_text(call: ast.Call) -> bool:
    """Any other call on the line may be the one that asked the model."""
    match call.func:
        case ast.Name(name):
            return hasattr(builtins, name) or name.endswith("Message")
        case ast.Attribute(_, name):
            return name in _TEXT_METHODS
    return False


def _is_bare_model(node: ast.expr, source: _Source, ran_at: float, imports: int) -> bool:
    """Whether it is one of LangChain's chat models, built with no callback that could take its answer."""
    match node:
        case ast.Call(_, _, keywords) if any(each.arg in (None, "callbacks") for each in keywords):
            return False
        case ast.Call(ast.Attribute(model, method)):
            return method in _SAME_MODEL and _is_bare_model(model, source, ran_at, imports)
        case ast.Call(ast.Name(name)):
            origin = _only_binding(name, source)
            is_langchains = isinstance(origin, ast.ImportFrom) and (origin.module or "").startswith("langchain")
            return is_langchains and (name == "init_chat_model" or name.startswith(("Chat", "AzureChat")))
        case ast.Name(name) if imports:
            match _only_binding(name, source):
                case ast.Assign([ast.Name()], value) | ast.AnnAssign(ast.Name(), _, ast.expr() as value):
                    return _is_bare_model(value, source, ran_at, imports - 1)
                case ast.ImportFrom(names=names) as origin if other := _imported(origin, source, ran_at):
                    original = next(each.name for each in names if (each.asname or each.name) == name)
                    return _is_bare_model(ast.Name(original), other, ran_at, imports - 1)
    return False


def _only_binding(name: str, source: _Source) -> ast.AST | None:
    """The statement that binds a name, if the whole file has just one. Then no scope can shadow it."""
    found = [
        parent
        for parent in ast.walk(source.tree)
        for node in ast.iter_child_nodes(parent)
        if _bound_by(node) in (name, "*")
    ]
    return found[0] if len(found) == 1 else None


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name):
            return name
        case ast.alias(name, other):
            return other or name
    return getattr(node, "name", None)  # of a function, a class, an exception or a pattern


def _imported(origin: ast.ImportFrom, source: _Source, ran_at: float) -> _Source | None:
    """The app's own module that an import names, if only one file beside or above this one fits."""
    parents = source.path.parents
    roots = parents[origin.level - 1 : origin.level] if origin.level else parents
    folders = (root.joinpath(*(origin.module or "").split(".")) for root in roots)
    files = [file for each in folders for file in (Path(f"{each}.py"), each / "__init__.py") if file.is_file()]
    return _source(files[0], ran_at) if len(files) == 1 else None
