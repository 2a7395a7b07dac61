import subprocess
import sys

import pytest


@pytest.fixture
def command(tmp_path):
    """Runs `stepwise` in a process of its own, from an empty folder."""

    def run(*arguments):
        line = [sys.executable, "-P", "-m", "stepwise.cli", *map(str, arguments)]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, encoding="utf-8")

    return run
