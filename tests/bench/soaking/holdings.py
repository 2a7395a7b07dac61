"""What the process holds while no run is going on."""

import asyncio
import gc
import linecache
import re
import sys
import threading
from collections import Counter
from typing import NamedTuple

import httpcore2
import psutil
import urllib3


class Holdings(NamedTuple):
    resident_mb: float
    blocks: int  # of Python's allocator, which unlike the resident size falls when objects are freed
    heap_mb: float  # in use in the C allocator, which has the larger objects and those of libraries
    threads: Counter
    tasks: Counter
    sockets: int  # less those that wait in an HTTP client's pool for its next request
    files: Counter


def kept_alive(pool):
    if type(pool) in (httpcore2.ConnectionPool, httpcore2.AsyncConnectionPool):
        idle = [each._connection for each in pool.connections if each._connection and each.is_idle()]
        return [each._network_stream.get_extra_info("socket") for each in idle]
    if type(pool) is urllib3.HTTPConnectionPool and pool.pool:
        return [each.sock for each in pool.pool.queue if each and each.sock]
    return []


def measure():
    linecache.clearcache()  # printing a traceback fills it
    gc.collect()
    psutil.heap_trim()  # the C allocator keeps freed pages, more or fewer from one round to the next
    process, me = psutil.Process(), asyncio.current_task()
    tasks = [one for one in gc.get_objects() if type(one) is asyncio.Task and not one.done() and one is not me]
    pooled = {socket.fileno() for one in gc.get_objects() for socket in kept_alive(one)}
    heap = psutil.heap_info()
    return Holdings(
        process.memory_info().rss / 1e6,
        sys.getallocatedblocks(),
        (heap.heap_used + heap.mmap_used) / 1e6,
        Counter(re.sub(r"[-_ ]?\d+", "", thread.name) for thread in threading.enumerate()),
        Counter(task.get_coro().__qualname__ for task in tasks),
        sum(each.fd not in pooled for each in process.net_connections()),
        Counter(file.path.rpartition("/")[2] for file in process.open_files()),
    )
