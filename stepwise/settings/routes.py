"""The settings that say where models are served, and which calls go there."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from stepwise.settings.base import Section
from stepwise.settings.durations import DURATION, seconds
from stepwise.settings.scopes import Scope

IN_PROCESS = "llama-cpp-python"
HTTP_KINDS = ("llama.cpp", "openai", "anthropic")
KINDS = (*HTTP_KINDS, IN_PROCESS)  # plugins offer more
_FIXED_PARAMS = ("model", "messages", "input", "system", "instructions", "stream")
CACHED_FOR = "1h"
Count = Annotated[int, Field(ge=1)]


class Endpoint(Section):
    """An `[endpoints.NAME]` table: a server of models, what it accepts, and its limits."""

    kind: str = Field(min_length=1)
    url: str = ""
    model: str | None = None
    api_key_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    local: bool = False
    region: str | None = Field(None, min_length=1)
    cache_marks: bool | None = None  # None: only where the kind or the host shows that they are accepted
    batch: bool | None = None  # whether it has its provider's batch API; None: only at the provider's own host
    flex: bool = False  # whether its models are served on OpenAI's flex tier
    options: dict[str, Any] = Field(default_factory=dict, repr=False)  # for a plugin's kind
    api_version: str | None = Field(None, pattern=r"^[\w.-]+$")  # Azure's, which may also be written in the url

    drop_params: tuple[str, ...] = ()  # these three change the body of a routed request
    clamp_params: dict[str, int | float] = Field(default_factory=dict)
    set_params: dict[str, Any] = Field(default_factory=dict, repr=False)

    context: Count | None = None  # what it accepts. None: ask a llama-server; elsewhere, no limit
    tools: bool | None = None
    schemas: bool | None = None
    images: bool | None = None

    slots: Count | None = None  # its capacity and rate limits
    total_context: Count | None = None
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    tasks: Count | None = None
    tasks_per_minute: Count | None = None
    reserve: float = Field(0.25, ge=0, lt=1)
    pause_background: bool | None = None  # None: on llama.cpp, whose slots share one processor

    path: Path | None = None  # these two are for the in-process kind
    threads: Count | None = None

    def __hash__(self) -> int:
        return hash((self.kind, self.url, self.model, self.path))

    @property
    def is_local(self) -> bool:
        return self.local or self.kind == IN_PROCESS

    def within(self, scope: Scope) -> bool:
        return scope.allows(local=self.is_local, region=self.region)

    @model_validator(mode="before")
    @classmethod
    def _split_api_version(cls, given: Any) -> Any:
        url = given.get("url") if isinstance(given, dict) else None
        found = re.fullmatch(r"([^?]*)\?api-version=([\w.-]+)", url) if isinstance(url, str) else None
        return given | {"url": found[1], "api_version": found[2]} if found else given

    @field_validator("drop_params", "clamp_params", "set_params")
    @classmethod
    def _check_params(cls, params: Collection[str]) -> Collection[str]:
        if fixed := [name for name in params if name in _FIXED_PARAMS]:
            raise ValueError(f"{fixed[0]!r} is the call itself, and not a parameter; remove it")
        return params

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", url):
            raise ValueError("write a URL such as http://127.0.0.1:8080/v1")
        if parts.username is not None or parts.query or parts.fragment:
            raise ValueError(
                "a URL takes no credentials, and no query but api-version; name the key's variable in api_key_env"
            )
        return url.rstrip("/")

    @field_validator("path")
    @classmethod
    def _anchor(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @model_validator(mode="after")
    def _check_place(self) -> Endpoint:
        needed, other = ("path", "url") if self.kind == IN_PROCESS else ("url", "path")
        if self.kind in KINDS and (not getattr(self, needed) or getattr(self, other) or self.options):
            raise ValueError(f"an endpoint of kind {self.kind!r} takes a {needed}, and no {other} or options")
        return self


class Rung(NamedTuple):
    """One entry of a route's `degrade` list: what to try when its endpoints are overloaded."""

    kind: Literal["model", "cache", "wait"]
    endpoint: str | None = None
    seconds: float = 0.0  # the oldest answer, or the longest wait


def _rung(text: str) -> Rung:
    word, _, duration = text.partition(" ")
    if word not in ("cache", "wait"):
        return Rung("model", text)
    if duration and not re.fullmatch(DURATION, duration):
        raise ValueError(f"{duration!r} is not a duration; write one as in '{word} 5s'")
    if word == "cache":
        return Rung("cache", None, seconds(duration or CACHED_FOR))
    return Rung("wait", None, seconds(duration) if duration else math.inf)


class Route(Section):
    """A `[[routes]]` table: the endpoints that serve some models or steps, for each latency class."""

    models: tuple[str, ...] = Field((), min_length=1)  # left out: any model
    steps: tuple[str, ...] = Field((), min_length=1)  # left out: any step
    interactive: tuple[str, ...] = ()
    near_real_time: tuple[str, ...] = ()
    background: tuple[str, ...] = ()
    degrade: tuple[str, ...] = ()
    retries: int = Field(2, ge=0, le=100)
    shadow: float | None = Field(None, ge=0, le=1)  # if set, it takes no call, and is sent copies of this share

    @field_validator("degrade")
    @classmethod
    def _check_rungs(cls, degrade: tuple[str, ...]) -> tuple[str, ...]:
        for text in degrade:
            _rung(text)
        return degrade

    @model_validator(mode="after")
    def _check_calls(self) -> Route:
        if not (self.models or self.steps):
            raise ValueError('a route needs `models`, `steps` or both; write models = ["*"] for every call')
        return self

    @cached_property
    def rungs(self) -> list[Rung]:
        return list(map(_rung, self.degrade))

    @property
    def names(self) -> tuple[str, ...]:
        lesser = (rung.endpoint for rung in self.rungs if rung.endpoint is not None)
        return (*self.interactive, *self.near_real_time, *self.background, *lesser)

    def covers(self, model: str, scope: Scope) -> bool:
        if self.steps and scope.step_patterns.isdisjoint(self.steps):
            return False
        return not self.models or any(fnmatchcase(model, pattern) for pattern in self.models)

    def listed(self, latency: str) -> tuple[str, ...]:
        """The endpoints for a class. One that lists none takes those of the next more urgent class."""
        if latency == "background" and self.background:
            return self.background
        return self.near_real_time if latency != "interactive" and self.near_real_time else self.interactive


def check_names(routes: Iterable[Route], known: Collection[str]) -> None:
    for number, route in enumerate(routes, 1):
        if not route.listed("background"):
            raise ValueError(f'route {number} lists no endpoint; add a line such as interactive = ["near"]')
        for name in route.names:
            if name not in known:
                choices = ", ".join(map(repr, known)) or "none"
                raise ValueError(f"route {number} names {name!r}, which is not in [endpoints] (found: {choices})")
