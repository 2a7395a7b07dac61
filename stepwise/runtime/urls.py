"""What a URL says of its server."""

from __future__ import annotations

import ipaddress
import re
from functools import lru_cache
from urllib.parse import urlsplit

KEEP_WARM_S = 55.0  # load balancers commonly close an idle connection after 60


def host_of(url: str) -> str | None:
    """The host and port. The query is cut off first, so that requests which differ only there are parsed once."""
    return _host_of(url.partition("?")[0])


@lru_cache(maxsize=1024)
def _host_of(url: str) -> str | None:
    parts = urlsplit(url if "//" in url else f"//{url}")
    return parts.netloc.rpartition("@")[2].lower() or None


def is_loopback(host: str | None) -> bool:
    name = urlsplit(f"//{host}").hostname or ""
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=1024)
def _server_of(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    scheme, host = parts.scheme, parts.netloc.rpartition("@")[2].lower()
    name, _, port = host.rpartition(":") if re.search(r":\d+$", host) else (host, "", "")
    return "localhost" if is_loopback(host) else name, port or ("443" if scheme == "https" else "80")


def server_of(url: str) -> tuple[str, str]:
    """A server, under one name for the usual ways to write it."""
    return _server_of(url.partition("?")[0])
