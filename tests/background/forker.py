"""Runs the `stepwise` command in a child for each line of its input, and prints the child's id."""

import gc
import json
import os
import signal
import sys

import langchain_anthropic  # noqa: F401
import openai.resources  # noqa: F401

import stepwise.background.worker
import stepwise.cli.app
import tests.background.graphs  # noqa: F401

if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    for line in sys.stdin:
        if child := os.fork():
            print(child, flush=True)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(2, 1)
        variables, sys.argv[1:] = json.loads(line)
        os.environ.clear()
        os.environ |= variables
        stepwise.cli.main()
        break
