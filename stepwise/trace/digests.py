"""Keyed digests, which stand for a user's data in a trace.

A plain digest of a short text gives the text away to whoever tries candidates. These need a key that is never stored
with them.

| Digest of                     | Key, unless `digest_key` is set   | So equal values match         |
| an id: a thread's, a tenant's | a file outside `home`             | for one user of one machine   |
| a prompt or an answer         | random, and only in memory        | within a process and its forks |

Ids must be found again later, as by `stepwise runs --tenant`. Text need not be, so no file can give it back.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from uuid import UUID

import platformdirs

from stepwise.runtime import files
from stepwise.runtime.errors import warn_once
from stepwise.settings.options import Settings
from stepwise.trace.model import Trace

KEY_BYTES = 32
MAX_METADATA = 32  # pairs
_LIBRARIES_KEYS = ("langgraph_", "ls_", "lc_", "checkpoint_")
_ID_DIGEST = re.compile(r"#[0-9a-f]{16}")
_process_key = os.urandom(KEY_BYTES)


def text_key(settings: Settings) -> bytes:
    """The key for the checksums of prompts and answers."""
    return _derived(settings.digest_key.get_secret_value()) if settings.digest_key else _process_key


def thread_checksum(thread_id: object) -> str:
    """Stands for a thread id in memory. It has no key, so pass it through `of_id` before it is stored."""
    return hashlib.sha256(ascii(str(thread_id)).encode()).hexdigest()[:16]


def metadata_checksums(metadata: Mapping[str, object]) -> list[str]:
    """Stand for the app's own plain keys and values in a config's metadata, as `thread_checksum` does for an id."""
    pairs = (
        pair_checksum(key, str(value).lower() if type(value) is bool else str(value))
        for key, value in metadata.items()
        if isinstance(value, str | int | float | UUID) and not str(key).startswith(_LIBRARIES_KEYS)
    )
    return list(islice(pairs, MAX_METADATA))


def pair_checksum(key: str, value: str) -> str:
    return thread_checksum(f"{key}={value}")


def of_id(kind: str, value: str, settings: Settings, *, create_key: bool = False) -> str:
    """The digest of an id of some kind, such as "tenant". It may read the key file, so keep it off event loops."""
    if _ID_DIGEST.fullmatch(value):
        return value
    key = text_key(settings)
    if not settings.digest_key and (create_key or os.path.exists(key_file())):
        key = _stored_key(settings.home)
    return "#" + hashlib.blake2b(ascii((kind, value)).encode(), key=key, digest_size=8).hexdigest()


def with_ids_hidden(trace: Trace, settings: Settings) -> Trace:
    """The trace as it may leave this process. It shares its spans with the original."""
    hide = partial(of_id, settings=settings, create_key=settings.store_traces)
    tenant = trace.tenant if settings.store_content else trace.tenant and hide("tenant", trace.tenant)
    metadata = [hide("metadata", pair) for pair in trace.metadata]
    return replace(trace, tenant=tenant, thread=trace.thread and hide("thread", trace.thread), metadata=metadata)


def key_file() -> Path:
    """Not in stepwise's own configuration folder, which on macOS and Windows is also the default `home`."""
    return platformdirs.user_config_path("stepwise-key", appauthor=False) / "key"


@lru_cache(maxsize=16)
def _derived(secret: str) -> bytes:
    return hashlib.sha256(ascii(secret).encode()).digest()


@lru_cache(maxsize=64)
def _stored_key(home: Path) -> bytes:
    file = key_file()
    try:
        if file.is_relative_to(home):
            problem = "it is inside STEPWISE_HOME"
        else:
            if not file.exists():
                _create(file)
            if len(secret := file.read_bytes().strip()) >= KEY_BYTES:
                return hashlib.sha256(secret).digest()
            problem = "it is too short"
    except OSError as error:
        problem = error.strerror or type(error).__name__
    warn_once(
        "digest key",
        f"The key file {file} cannot be used ({problem}), so other processes cannot find this one's runs by tenant "
        "or thread. Set STEPWISE_DIGEST_KEY to a long random secret.",
    )
    return _process_key


def _create(file: Path) -> None:
    """Several processes may be first at once. A link appears whole, and only the first one succeeds."""
    files.make_folder(file.parent)
    draft = file.with_name(f"draft-{os.urandom(8).hex()}")
    try:
        with open(draft, "w", encoding="ascii", opener=files.opener) as stream:
            stream.write(os.urandom(KEY_BYTES).hex())
        with suppress(FileExistsError):
            os.link(draft, file)
    finally:
        draft.unlink(missing_ok=True)
