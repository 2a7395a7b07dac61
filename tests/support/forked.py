"""Runs a script or the `stepwise` command in a process that is forked from one with the large libraries imported.

Importing LangGraph and the OpenAI SDK takes seconds, and most commands take a tenth of that. stepwise itself is
imported anew. A test of what is imported, or of how the interpreter starts or ends, needs `subprocess`.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["langgraph.graph", "langgraph.prebuilt", "langchain_openai", "openai.resources.chat", "rich.console", "typer"]
)


def command(*arguments, cwd=None, **variables):
    """As `subprocess.run` gives it, with the output as text."""
    main = partial(runpy.run_module, "stepwise.cli", run_name="__main__")
    return _completed(main, ["stepwise", *arguments], cwd, variables)


def file(path, *arguments, cwd=None, **variables):
    """The same for a Python file."""
    return _completed(partial(runpy.run_path, str(path), run_name="__main__"), [path, *arguments], cwd, variables)


def script(source, *arguments, cwd=None, **variables):
    """What `python -c` prints. It must succeed. Its hash seed is not this process's."""
    done = _completed(partial(exec, source, {"__name__": "__main__"}), ["-c", *arguments], cwd, variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _completed(main, words, cwd, variables):
    line = [*map(str, words)]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "out"), Path(folder, "err")]
        child = _context.Process(target=_run, args=(main, line, cwd or os.getcwd(), os.environ | variables, outputs))
        child.start()
        try:
            child.join()
        finally:
            child.kill()
        return subprocess.CompletedProcess(line, child.exitcode, *(each.read_text("utf-8") for each in outputs))


def _run(main, line, cwd, variables, outputs):
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ |= variables
    sys.argv = line
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends a child without them
