"""Completion, through the script that a user installs and a real bash."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# `true` keeps bash from replacing itself with stepwise, which finds the shell among its parents.
SCRIPT = """
stepwise --show-completion > completion.sh; true
source completion.sh
COMP_WORDS=(stepwise "$@") COMP_CWORD=$#
_stepwise_completion stepwise
echo "${COMPREPLY[@]}"
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
@pytest.mark.parametrize(
    ("typed", "offered"), [("dem", "demo"), ("cache cl", "clear"), ("compare --spec", "--speculate")]
)
def test_bash_completes_commands_and_options(typed, offered, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    done = subprocess.run(["bash", "-c", SCRIPT, "bash", *typed.split()], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (offered, "")
