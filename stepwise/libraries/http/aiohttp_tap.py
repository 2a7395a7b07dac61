"""aiohttp. Its responses belong to their session, so an early one is handed over already read."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwise.calls.context import Here
from stepwise.calls.waiting import Sync
from stepwise.libraries import patching
from stepwise.libraries.http import replies, wire
from stepwise.scout import knowledge
from stepwise.scout.reader import Reader
from stepwise.scout.values import Awaitable, Context, NotUnderstood, Pending

_OPTIONS = {"params", "headers", "timeout", "allow_redirects"}


class _Aiohttp(wire.Client):
    def __init__(self, *, keeps_cookies: bool = True) -> None:
        self.keeps_cookies = keeps_cookies

    def status(self, response: Any) -> int:
        return int(response.status)

    async def buffer(self, io: Sync, response: Any) -> Any:
        # Cookies that an early reply sets would not reach the real session.
        if not self.bounded(response) or ("set-cookie" in response.headers and not self.keeps_cookies):
            return response
        return wire.Reply(response.status, response.reason, (), await response.read(), extra=response)

    def rebuild(self, reply: wire.Reply) -> Any:
        import aiohttp

        response = copy.copy(reply.extra)
        response._released = False
        response.content = aiohttp.StreamReader(_Idle(), 2 * len(reply.body) + 2**16, loop=response._loop)  # type: ignore[arg-type]
        response.content.feed_data(reply.body)
        response.content.feed_eof()
        return response

    def whole(self, reply: wire.Reply) -> Any:
        return reply.extra


class _Idle:
    """The protocol of a stream that is already whole."""

    _reading_paused = False

    def resume_reading(self, *args: Any, **kwargs: Any) -> None:
        return None


def _is_plain(session: Any) -> bool:
    connector = session._connector
    special = (
        session._default_auth or session._trace_configs or getattr(session, "_middlewares", None) or session._trust_env
    )
    usual = type(connector).__name__ == "TCPConnector" and connector._ssl is True and not session._raise_for_status
    return usual and not special and not len(session.cookie_jar) and not getattr(session, "_default_proxy", None)


def _wire(base: Any, headers: Any, method: str, url: Any, options: dict[str, Any], *, plain: bool) -> wire.Wire:
    import yarl

    full = yarl.URL(str(base)).join(yarl.URL(url)) if base else yarl.URL(url)
    sent = [*dict(headers or {}).items(), *dict(options.get("headers") or {}).items()]
    setup = repr(options.get("params")), options.get("allow_redirects", True)
    special = not plain or bool(set(options) - _OPTIONS)
    repeatable = isinstance(options.get("data"), bytes | str | None)
    return wire.Wire("aiohttp", method.upper(), str(full), [(str(k), v) for k, v in sent], setup, special, repeatable)


async def _request(
    io: Sync, here: Here, send: Callable[[], Any], session: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    if len(args) != 2 or session.closed:
        return await send()
    sent = _wire(session._base_url, session.headers, args[0], args[1], kwargs, plain=_is_plain(session))
    return await wire.exchange(io, here, _Aiohttp(), sent, send)


def install() -> None:
    import aiohttp

    patching.tap_with(aiohttp.ClientSession, "_request", _request)


class _Request(Context):
    """What `session.get` gives: it may be awaited or entered."""

    def __init__(self, read: Callable[[], Any]) -> None:
        super().__init__()
        self.read = read

    def do_enter(self, reader: Reader) -> Any:
        return self.read()

    do_await = do_enter


class _Session(Context):
    def __init__(self, r: Reader, base_url: Any = None, *, headers: Any = None, timeout: Any = None) -> None:
        super().__init__()
        self.setup = base_url, headers, timeout

    def do_get(self, r: Reader, url: Any, **options: Any) -> _Request:
        return _Request(partial(self._get, r, url, options))

    def do_post(self, r: Reader, url: Any, **options: Any) -> _Request:
        return _Request(partial(replies.write, r, "POST"))

    def do_close(self, r: Reader) -> Awaitable:
        return Awaitable(lambda: None)

    def _get(self, r: Reader, url: Any, options: dict[str, Any]) -> Any:
        client = _Aiohttp(keeps_cookies=False)
        if set(options) - _OPTIONS:
            raise NotUnderstood("these options")
        try:
            (base, headers, timeout), url, options = copy.deepcopy(r.real((self.setup, url, options), carry=True))
        except Pending as pending:
            return replies.foresee(r, client, pending.needs, None, is_async=True, awaits=True)

        async def send() -> Any:
            import aiohttp

            async with aiohttp.ClientSession(
                base, headers=headers, **({"timeout": timeout} if timeout else {})
            ) as session:
                response = await session.get(url, **options)
                if client.bounded(response):
                    await response.read()
                return response

        sent = r.attempt(_wire, base, headers, "GET", url, options, plain=True)
        return replies.foresee(r, client, sent, send, is_async=True, awaits=True)


@knowledge.knows("aiohttp.client.ClientSession.get")
def _get(r: Reader, session: Any, url: Any, **options: Any) -> _Request:
    if type(session).__module__ != "aiohttp.client" or not _is_plain(session):
        raise NotUnderstood("this session")
    return _Session(r, session._base_url, headers=dict(session.headers), timeout=session.timeout).do_get(
        r, url, **options
    )


knowledge.knows("aiohttp.client.ClientSession")(_Session)
knowledge.add(lambda r, make, args, kwargs: r.native(make, args, kwargs), "aiohttp.client.ClientTimeout")
