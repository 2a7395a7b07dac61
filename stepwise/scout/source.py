"""Finds the syntax tree of a live function.

`inspect.getsource` is wrong for two lambdas on a line, for decorators and for edited files. So the
file is compiled again, and a node is trusted only if its code equals the function's.
"""

from __future__ import annotations
import __future__

import ast
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from stepwise.runtime import clock
from stepwise.scout.isolation import quietly

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
MAX_SOURCE_LINES = 30_000
MAX_FUNCTIONS = 8192
PARSE_TRIES = 5
KEEP_TREES_S = 3.0
_parsed_at = 0.0
_nodes: dict[int, tuple[Function | None, CodeType]] = {}
# Packages that an app is built on. A finding inside one is reported at the app's line that called it.
FRAMEWORKS = (
    "langchain", "langgraph", "langsmith", "stepwise", "pydantic", "openai", "anthropic", "httpx", "httpcore",
    "requests", "urllib3", "aiohttp", "anyio", "tenacity", "tqdm", "rich", "loguru", "structlog", "dotenv",
    "opentelemetry", "backoff", "stamina", "langfuse", "click", "typing_extensions", "botocore",
    "groq", "yaml",
)  # fmt: skip


@lru_cache(maxsize=8192)
def is_framework(module: str) -> bool:
    package = module.partition(".")[0]
    if module.startswith("stepwise.cli.demo"):
        return False
    if is_standard(module) or package.rstrip("2") in FRAMEWORKS:
        return True
    # langchain_openai is one, and the app's own langchain_helpers.py is not.
    file = _file_of(package)
    return package.partition("_")[0] in FRAMEWORKS and (not file or "-packages" in file)


@lru_cache(maxsize=8192)
def is_standard(module: str) -> bool:
    """An app may have a `secrets.py` or a `statistics.py` of its own."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names or module == "__main__":
        return False
    file = _file_of(package)
    return not file.endswith(".py") or file.startswith(os.path.dirname(ast.__file__))


def is_installed(module: str) -> bool:
    return "-packages" in _file_of(module.partition(".")[0])


def _file_of(package: str) -> str:
    module = sys.modules.get(package)
    # `vars` would load a module that `importlib.util.LazyLoader` made.
    names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    return names.get("__file__") or ""


def node_of(code: CodeType, slowly: Callable[[], Any] = nullcontext) -> Function | None:
    """The function's node. The first search for it is made inside `slowly()`."""
    if (found := _nodes.get(id(code))) is None:
        if len(_nodes) >= MAX_FUNCTIONS:
            _nodes.clear()
        with slowly():
            found = _nodes[id(code)] = _search(code), code
    return found[0]


def _search(code: CodeType) -> Function | None:
    for _ in range(2):
        lines = linecache.getlines(code.co_filename)
        for text in (_excerpt(lines, code.co_firstlineno), lines) if len(lines) <= MAX_SOURCE_LINES else ():
            if node := _find("".join(text), code):
                return node
        linecache.checkcache(code.co_filename)  # a module that was reloaded has newer lines than the cache
    return None


def _excerpt(lines: list[str], line: int) -> list[str]:
    """The file's head and the definition around a line, with the rest blank: a large file is slow to parse."""
    starts = [number for number, text in enumerate(lines) if text.startswith(("def ", "async def ", "class ", "@"))]
    starts = [number for number in starts if not lines[number - 1].startswith(("@", ")"))] or starts
    first = max((number for number in starts if number < line), default=0)
    last = min((number for number in starts if number >= line), default=len(lines))
    head = min(starts[0], first) if starts else 0
    return [*lines[:head], *["\n"] * (first - head), *lines[first:last]]


def _find(text: str, code: CodeType) -> Function | None:
    tree = tree_of(text)
    line = code.co_firstlineno
    statement = next((s for s in (tree.body if tree else []) if first_line(s) <= line <= (s.end_lineno or 0)), None)
    if tree is None or statement is None:
        return None
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    # Bytecode depends on which names the unit imports, and a notebook compiles each statement alone.
    for body in ((*_imports(tree), statement), (statement,), tuple(tree.body)):
        if code in _compiled(body, code.co_filename, flags):
            return _pick(statement, code)
    return None


@lru_cache(maxsize=64)
def _compiled(body: tuple[ast.stmt, ...], file: str, flags: int) -> tuple[CodeType, ...]:
    try:
        return tuple(_codes(quietly(compile, ast.Module(list(body), []), file, "exec", flags, dont_inherit=True)))
    except SyntaxError:  # the file was edited since it was loaded
        return ()


@lru_cache(maxsize=64)
def tree_of(text: str) -> ast.Module | None:
    """The caller must not change it."""
    global _parsed_at
    _parsed_at = clock.monotonic()
    try:
        return quietly(_parse, text)  # Python warned of any bad escape when it loaded the file
    except (SyntaxError, ValueError):
        return None


def drop_old_trees() -> None:
    """Free the trees of whole files once parsing has stopped. Each full collection of the app's would walk them."""
    if tree_of.cache_info().currsize and clock.monotonic() - _parsed_at >= KEEP_TREES_S:
        tree_of.cache_clear()
        _compiled.cache_clear()


def _parse(text: str) -> ast.Module:
    """Python 3.11 counts a tree's depth for all threads at once, so a parse fails if another comes in between."""
    for _ in range(PARSE_TRIES - 1):
        with suppress(SystemError):
            return ast.parse(text)
    return ast.parse(text)


def _imports(tree: ast.Module) -> list[ast.stmt]:
    return [statement for statement in tree.body if isinstance(statement, ast.Import | ast.ImportFrom)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def first_line(node: ast.stmt | ast.expr) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def _around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The node and those inside it, outermost first, without the statements that lie elsewhere."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt) or first_line(child) <= line <= (child.end_lineno or 0):
            yield from _around(child, line)


def _pick(statement: ast.stmt, code: CodeType) -> Function | None:
    found = [
        node
        for node in _around(statement, code.co_firstlineno)
        if isinstance(node, Function)
        and first_line(node) == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:
        spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and d and c is not None]
        found = [node for node in found if isinstance(node, ast.Lambda) and spans and _covers(node.body, spans)]
    return found[-1] if found else None  # the walk is outermost first


def _covers(node: ast.expr, spans: list[tuple[tuple[int, int], tuple[int, int]]]) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    inside = [span for span in spans if start <= span[0] and span[1] <= end]
    return any(span == (start, end) for span in spans) or len(inside) == len(spans)


def _own_nodes(node: Function) -> Iterator[ast.AST]:
    pending: list[ast.AST] = list(node.body) if isinstance(node.body, list) else [node.body]
    while pending:
        yield (child := pending.pop())
        if not isinstance(child, Function):
            pending.extend(ast.iter_child_nodes(child))


@lru_cache(maxsize=8192)
def is_generator(node: Function) -> bool:
    return any(isinstance(child, ast.Yield | ast.YieldFrom) for child in _own_nodes(node))


def returns_nothing(function: object) -> bool:
    node = node_of(function.__code__) if isinstance(function, FunctionType) else None
    if node is None or isinstance(node, ast.Lambda) or is_generator(node):
        return False
    return not any(isinstance(child, ast.Return) and child.value for child in _own_nodes(node))
