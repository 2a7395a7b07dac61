"""llama-server's own routes, and what they can be made to say about prefix reuse."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stepwise.serving.bodies import Json, Payloads, encode, read_all
from stepwise.serving.client import fetch
from stepwise.serving.history import digest

_PROBE = list(range(300, 308))  # token ids that every vocabulary has and no real prompt opens with
_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
SPLIT_FLAGS = "-np 4 -c 16384 --slot-save-path DIR"


@dataclass(frozen=True, slots=True)
class Timings:
    evaluated: int
    cached: int
    prefill_ms: float
    generated: int
    decode_ms: float

    @classmethod
    def find(cls, payloads: list[bytes]) -> Timings | None:
        for text in payloads:
            if b'"timings"' in text:
                with suppress(KeyError, TypeError, ValueError):
                    told = json.loads(text)["timings"]
                    names = ("prompt_n", "cache_n", "prompt_ms", "predicted_n", "predicted_ms")
                    return cls(*(told[name] for name in names))
        return None


@dataclass(frozen=True, slots=True)
class Api:
    root: str
    headers: Mapping[str, str] = field(repr=False)
    timeout_s: float | None
    local: bool

    async def ask(self, path: str, body: Json | None = None) -> tuple[int, Any]:
        data = None if body is None else encode(body)
        response = await fetch(self.root + path, self.headers, data, self.timeout_s, local=self.local)
        text = await read_all(response.body)
        return response.status, json.loads(text) if response.status == 200 else None

    async def need(self, path: str, body: Json | None = None) -> Any:
        status, answer = await self.ask(path, body)
        if status != 200:
            raise ConnectionError(f"{path} answered {status}")
        return answer

    async def slot(self, number: int, action: str, filename: str = "") -> Json | None:
        answer: Json | None = (await self.ask(f"/slots/{number}?action={action}", {"filename": filename}))[1]
        return answer

    async def prefill(self, request: Json, slot: int | None) -> Timings | None:
        """Have the prompt read and nothing more. It streams, since only a stream can be cancelled."""
        body = {name: value for name, value in request.items() if name not in _LIMITS}
        body |= {"max_tokens": 1, "stream": True, "id_slot": -1 if slot is None else slot}
        url = f"{self.root}/v1/chat/completions"
        response = await fetch(url, self.headers, encode(body), self.timeout_s, local=self.local, connection="once")
        payloads = Payloads(response)
        return Timings.find(payloads.feed(await read_all(response.body)) + payloads.feed(b""))

    async def can_save(self) -> bool:
        """An unknown action is a 400 with --slot-save-path, and a 501 without."""
        return (await self.ask("/slots/0?action=none", {}))[0] == 400

    async def identify(self, props: Json) -> tuple[str | None, float]:
        """A name for the model, build and flags (None if idle slots are cleared), and the ms for a token.

        The server would restore a file from other weights of the same shape, and tells no hash of
        its own. So the name includes the model's odds on a fixed prompt, which every layer affects.
        The probes evaluate ten tokens. The first two are not pinned, so that the server moves what
        they displace to its host cache.
        """
        once = {"n_predict": 1, "temperature": 0}
        first = await self.need("/completion", once | {"prompt": _PROBE, "n_probs": 8, "cache_prompt": False})
        token_ms = first["timings"]["prompt_ms"] / len(_PROBE)
        if props["total_slots"] > 1:
            await self.need("/completion", once | {"prompt": [_PROBE[-1]]})
            again = {"prompt": [*_PROBE, _PROBE[0]], "id_slot": first["id_slot"]}
            if not (await self.need("/completion", once | again))["timings"]["cache_n"]:
                return None, token_ms
        odds = [(top["id"], round(top["logprob"], 4)) for top in first["completion_probabilities"][0]["top_logprobs"]]
        meta = (await self.need("/v1/models"))["data"][0]["meta"]
        file = _file_version(props["model_path"])
        return digest(odds, meta, props["build_info"], props["total_slots"], file), token_ms


def _file_version(path: str) -> tuple[int, int] | None:
    """Covers weights that a short probe does not reach, such as unused experts, if the file is here."""
    try:
        status = os.stat(path) if os.path.isabs(path) else None
    except OSError:
        return None
    return status and (status.st_size, status.st_mtime_ns)


def root_of(url: str) -> str:
    return url.partition("?")[0].removesuffix("/chat/completions").removesuffix("/v1")
