"""What the process holds while no run is going on."""

import asyncio
import gc
import re
import sys
import threading
from collections import Counter
from typing import NamedTuple

import httpcore2
import psutil


class Holdings(NamedTuple):
    resident_mb: float
    blocks: int  # of Python's allocator, which unlike the resident size falls when objects are freed
    threads: Counter
    tasks: Counter
    sockets: int  # less those that wait in an HTTP client's pool for its next request
    files: Counter


def measure():
    gc.collect()
    process, me = psutil.Process(), asyncio.current_task()
    tasks = [one for one in gc.get_objects() if type(one) is asyncio.Task and not one.done() and one is not me]
    pools = [one for one in gc.get_objects() if type(one) in (httpcore2.ConnectionPool, httpcore2.AsyncConnectionPool)]
    idle = sum(each.is_idle() and "CONNECTION FAILED" not in each.info() for pool in pools for each in pool.connections)
    return Holdings(
        process.memory_info().rss / 1e6,
        sys.getallocatedblocks(),
        Counter(re.sub(r"[-_ ]?\d+", "", thread.name) for thread in threading.enumerate()),
        Counter(task.get_coro().__qualname__ for task in tasks),
        len(process.net_connections()) - idle,
        Counter(file.path.rpartition("/")[2] for file in process.open_files()),
    )
