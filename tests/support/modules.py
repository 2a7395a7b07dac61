"""Generated code goes into a real file, as the scout reads only source that it can find."""

import importlib.util
import os
import subprocess
import sys
import textwrap

PRELUDE = """\
import sys
from langgraph.graph import START, StateGraph
import stepwise
from stepwise.trace import store

def counting(steps):
    nodes = [(f"step{n}", lambda state: {"n": state["n"] + 1}) for n in range(steps)]
    return StateGraph(dict).add_sequence(nodes).add_edge(START, "step0")
"""


def load(path, source):
    path.write_text(source)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    sys.modules[path.stem] = module
    module.__loader__.exec_module(module)
    return module


def script_file(folder, source):
    """A file that has `source` after the prelude."""
    path = folder / "script.py"
    path.write_text(PRELUDE + textwrap.dedent(source))
    return path


def run_script(folder, source, *arguments, **environment):
    """Run `source` after the prelude in a new process, with `folder` first on its path."""
    command = [sys.executable, "-B", script_file(folder, source), *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=100)
