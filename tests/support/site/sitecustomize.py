"""Lets a process reach nothing but loopback. Python imports it at start-up where this folder is on PYTHONPATH."""

import _socket
import atexit
import gc

look_up = _socket.getaddrinfo


def refuse_other_hosts(host, *args, **kwargs):
    if host not in ("127.0.0.1", b"127.0.0.1", "localhost", None):
        raise PermissionError(f"A test tried to reach {host}.")
    return look_up(host, *args, **kwargs)


def collect_seldom():
    """Garbage collection is a third of the CPU time of a process that imports the SDKs and exits."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


_socket.getaddrinfo = refuse_other_hosts  # an audit hook would also be called for each of the scout's uses of `id`
if __name__ == "sitecustomize":
    collect_seldom()
