"""Finding a live function's syntax tree."""

import ast
import gc
import runpy

from stepwise.scout.source import node_of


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
