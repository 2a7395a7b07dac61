"""What a quoted annotation names, as under `from __future__ import annotations`.

The names are only looked up. Evaluating the annotation, as `typing.get_type_hints` does, could run the app's code.
"""

from __future__ import annotations

import ast
import builtins
import sys
import typing
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stepwise.scout.source import is_framework

ANY_CODE = object()  # stands for a lambda, or for a name that is not found and so could be a validator


class InACall(NamedTuple):
    """Something that an annotation calls or passes to a call. Like pydantic's validators, it holds that as `func`."""

    func: Any


def named_in(hint: Any, owner: Any) -> Iterator[Any]:
    """What the quoted parts of a hint name. `owner` is the class or the alias that has the hint."""
    if is_framework(owner.__module__):
        return
    if type(hint) in (str, typing.ForwardRef):
        module = sys.modules.get(getattr(hint, "__forward_module__", None) or owner.__module__)
        inner = {name: part for name, part in getattr(owner, "__dict__", {}).items() if isinstance(part, type)}
        names = ChainMap({owner.__name__: owner}, inner, vars(module or builtins), vars(builtins))
        yield from _in_text(getattr(hint, "__forward_arg__", hint), names)
    elif (origin := typing.get_origin(hint)) is not typing.Literal:
        for part in typing.get_args(hint)[: 1 if origin is typing.Annotated else None]:
            yield from named_in(part, owner)


def _in_text(text: str, names: Mapping[str, Any]) -> Iterator[Any]:
    try:
        yield from _in_type(ast.parse(text.strip(), mode="eval").body, names)
    except SyntaxError:
        yield ANY_CODE


def _in_type(node: ast.AST, names: Mapping[str, Any]) -> Iterator[Any]:
    """Where a type stands, a string is another quoted annotation."""
    if isinstance(node, ast.Constant):
        yield from _in_text(node.value, names) if isinstance(node.value, str) else ()
    elif isinstance(node, ast.Name | ast.Attribute):
        yield _found(node, names)
    elif isinstance(node, ast.Call):
        yield from _in_metadata(node, names)
    elif isinstance(node, ast.Subscript):
        yield (generic := _found(node.value, names))
        arguments = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        types = 0 if generic is typing.Literal else 1 if generic is typing.Annotated else len(arguments)
        for position, argument in enumerate(arguments):
            yield from (_in_type if position < types else _in_metadata)(argument, names)
    else:
        for part in ast.iter_child_nodes(node):
            yield from _in_type(part, names)


def _in_metadata(node: ast.AST, names: Mapping[str, Any], *, in_a_call: bool = False) -> Iterator[Any]:
    if isinstance(node, ast.Name | ast.Attribute):
        yield (found := _found(node, names))
        yield from [InACall(found)] * in_a_call
    elif isinstance(node, ast.Lambda):
        yield from [ANY_CODE] * in_a_call  # a bare one is a reducer, which pydantic ignores
    else:
        for part in ast.iter_child_nodes(node):
            yield from _in_metadata(part, names, in_a_call=in_a_call or isinstance(node, ast.Call))


def _found(node: ast.expr, names: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_found(node.value, names), "__dict__", {}).get(node.attr, ANY_CODE)
    return names.get(node.id, ANY_CODE) if isinstance(node, ast.Name) else ANY_CODE
