"""python share_bytecode.py FROM TO: gives one environment the bytecode that another has compiled.

Compiling the SDKs takes longer than most test runs in a new environment. uv links a package's files from its cache, so
a module of the same release is the same file in both environments, and only such a module's bytecode is shared.
"""

import sys
from contextlib import suppress
from importlib.util import source_from_cache
from pathlib import Path

old, new = map(Path, sys.argv[1:])
for compiled in old.glob("lib/**/__pycache__/*.pyc"):
    with suppress(OSError, ValueError):  # the module is absent, or pytest rewrote it
        twin = new / compiled.relative_to(old)
        if Path(source_from_cache(compiled)).samefile(source_from_cache(twin)):
            twin.parent.mkdir(exist_ok=True)
            twin.hardlink_to(compiled)
