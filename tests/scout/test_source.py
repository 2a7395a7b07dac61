"""Finding a live function's syntax tree."""

import ast
import gc
import runpy
import weakref

import stepwise
from stepwise.scout import source
from stepwise.scout.source import node_of
from tests.support.steps import row
from tests.support.watching import GIVEN


def test_a_parse_that_another_interrupts_still_finds_the_function(tmp_path):
    """A collection can run other code, or another thread, while the tree is being built."""
    (file := tmp_path / "long.py").write_text("def long(x):\n" + "    x = [x, 1]\n" * 5000)
    code, interrupted = runpy.run_path(str(file))["long"].__code__, []

    def interrupt(phase, _):
        if not interrupted:
            interrupted.append(ast.parse("1"))

    gc.collect()
    gc.callbacks.append(interrupt)
    try:
        node = node_of(code)
    finally:
        gc.callbacks.remove(interrupt)
    assert interrupted and node.name == "long"


def test_a_files_tree_is_freed_after_a_while_and_its_functions_are_not(tmp_path, monkeypatch):
    (file := tmp_path / "short.py").write_text(text := "LIMIT = 5\ndef short(x):\n    return x\n")
    code = runpy.run_path(str(file))["short"].__code__
    node, rest_of_the_file = node_of(code), weakref.ref(source.tree_of(text).body[0])
    monkeypatch.setattr(source, "KEEP_TREES_S", 600)
    source.drop_old_trees()
    assert rest_of_the_file()

    monkeypatch.setattr(source, "KEEP_TREES_S", 0)
    stepwise.wrap(row(lambda state: {}).compile()).invoke(GIVEN)
    assert not rest_of_the_file() and node_of(code) is node
