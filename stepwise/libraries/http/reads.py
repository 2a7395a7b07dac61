"""Which HTTP requests are known to only read (safety rule 1). Any other may act, whatever its method."""

from __future__ import annotations

from enum import Enum, auto
from urllib.parse import parse_qs, urlsplit

from stepwise.calls import declared
from stepwise.settings import patterns


def _with_any_query(method: str, base: str, paths: str) -> list[str]:
    return [f"{method} {base}/{path}{query}" for path in paths.split() for query in ("", "?*")]


_BRAVE, _SERPER = "https://api.search.brave.com/res/v1", "https://google.serper.dev"
_SERPER_SEARCHES = "search news images videos places scholar"
_MEDIAWIKI = "GET *://*.wikipedia.org/w/api.php?*"
_MEDIAWIKI_READS = {"query", "opensearch", "parse"}
# Endpoints that answer a question and keep nothing but the charge for it. Those that start a task are left out.
CATALOGUE = (
    *_with_any_query("POST", "https://api.tavily.com", "search extract"),
    *_with_any_query("POST", "https://api.exa.ai", "search contents findSimilar"),
    *_with_any_query("POST", _SERPER, _SERPER_SEARCHES),
    *_with_any_query("GET", _SERPER, _SERPER_SEARCHES),
    *_with_any_query("GET", _BRAVE, "web/search news/search images/search videos/search"),
    *_with_any_query("GET", "*://export.arxiv.org", "api/query"),
    *_with_any_query("GET", "https://*.wikipedia.org/w/rest.php/v1", "search/page search/title page/*"),
    "GET https://*.wikipedia.org/api/rest_v1/page/summary/*",
    _MEDIAWIKI,
)


class KnownRead(Enum):
    """How a request is known to be a read."""

    DECLARED = auto()  # by a pattern, or inside `read_only` code
    CATALOGUED = auto()
    RETRIEVER = auto()  # a GET inside one


def known_read(
    method: str, url: str | None, read_only: tuple[str, ...], *, in_retriever: bool, in_read_only: bool
) -> KnownRead | None:
    """`url` is None where the scout does not know it yet."""
    if url and read_only and (pattern := patterns.first_match(read_only, method, url)):
        declared.matched.add(pattern)
        return KnownRead.DECLARED
    if in_read_only:
        return KnownRead.DECLARED
    if in_retriever and method == "GET":
        return KnownRead.RETRIEVER
    return KnownRead.CATALOGUED if url and catalogued(method, url) else None


def catalogued(method: str, url: str) -> bool:
    pattern = patterns.first_match(CATALOGUE, method, url)
    if pattern == _MEDIAWIKI:  # one address serves every action
        return set(parse_qs(urlsplit(url).query).get("action", [""])) <= _MEDIAWIKI_READS
    return pattern is not None
