"""The settings that say where models are served, and which calls go there."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from stepwise.scopes import Scope
from stepwise.sections.base import Section

IN_PROCESS = "llama-cpp-python"


class Endpoint(Section):
    kind: Literal["llama.cpp", "openai", "anthropic", "llama-cpp-python"]
    url: str = ""
    model: str | None = None
    api_key_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    local: bool = False
    region: str | None = Field(None, min_length=1)
    slots: int | None = Field(None, ge=1)
    cache_marks: bool | None = None  # None: only where the kind or the host shows that they are accepted
    batch: bool | None = None  # whether it has its provider's batch API; None: only at the provider's own host
    flex: bool = False  # whether its models are served on OpenAI's flex tier

    path: Path | None = None  # these three are for the in-process kind
    context: int = Field(8192, ge=1)
    threads: int | None = Field(None, ge=1)

    @property
    def is_local(self) -> bool:
        return self.local or self.kind == IN_PROCESS

    def within(self, scope: Scope) -> bool:
        return scope.allows(local=self.is_local, region=self.region)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write a URL such as http://127.0.0.1:8080/v1")
        if parts.username is not None or parts.query or parts.fragment:
            raise ValueError("a URL takes no credentials or query; name the key's variable in api_key_env")
        return url.rstrip("/")

    @field_validator("path")
    @classmethod
    def _anchor(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @model_validator(mode="after")
    def _check_place(self) -> Endpoint:
        needed, other = ("path", "url") if self.kind == IN_PROCESS else ("url", "path")
        if not getattr(self, needed) or getattr(self, other):
            raise ValueError(f"an endpoint of kind {self.kind!r} takes a {needed}, and no {other}")
        return self


class Route(Section):
    models: tuple[str, ...] = Field(min_length=1)
    interactive: tuple[str, ...] = ()
    near_real_time: tuple[str, ...] = ()
    background: tuple[str, ...] = ()

    def covers(self, model: str) -> bool:
        return any(fnmatchcase(model, pattern) for pattern in self.models)

    def listed(self, latency: str) -> tuple[str, ...]:
        """The endpoints for a class. One that lists none takes those of the next more urgent class."""
        classes = {"background": self.background, "near_real_time": self.near_real_time}
        lists = [*classes.values(), self.interactive][[*classes, "interactive"].index(latency) :]
        return next(filter(None, lists), ())


def check_names(routes: Iterable[Route], known: Collection[str]) -> None:
    for number, route in enumerate(routes, 1):
        names = route.interactive + route.near_real_time + route.background
        if not names:
            raise ValueError(f'route {number} lists no endpoint; add a line such as interactive = ["near"]')
        for name in names:
            if name not in known:
                choices = ", ".join(map(repr, known)) or "none"
                raise ValueError(f"route {number} names {name!r}, which is not in [endpoints] (found: {choices})")
