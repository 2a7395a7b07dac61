"""Lets a process reach nothing but loopback. Python imports it at start-up where this folder is on PYTHONPATH."""

import sys


def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1", "localhost", None):
        raise PermissionError(f"A test tried to reach {arguments[0]}.")


sys.addaudithook(refuse_other_hosts)
