"""Detects query and body keys that differ as strings, but that a server reads as one parameter.

ASP.NET and Go ignore case. PHP, Rack and Express read `a[]` and `a[b]` as `a`, Spring reads `a.b`
so, and PHP reads `a.b` and `a b` as `a_b`. gRPC gateways accept `aB` for `a_b`, and OData accepts
`top` for `$top`.
"""

import re
import unicodedata
from collections.abc import Iterable

_SEGMENT_SEPARATOR = re.compile(r"[\[\].\0]")
# A leading `_` or `@` is significant: `_id` and `@type` are not `id` and `type`.
_IGNORED_CHARACTERS = re.compile(r"(?<=.)[\W_]", re.DOTALL)


class KeyIndex:
    def __init__(self, keys: Iterable[str]) -> None:
        self._keys_by_name: dict[str, str] = {}
        self._keys_by_path: dict[tuple[str, ...], str] = {}
        self._keys_by_prefix: dict[tuple[str, ...], str] = {}
        for key in keys:
            path = _split_key(key)
            self._keys_by_name[_normalize_name(key)] = self._keys_by_path[path] = key
            self._keys_by_prefix.update((path[:length], key) for length in range(1, len(path) + 1))
        self._max_length = max(map(len, self._keys_by_path), default=0)

    def find_conflict(self, key: str) -> str | None:
        """Returns an indexed key that `key` equals, contains or is nested in, but no sibling."""
        path = _split_key(key)
        parents = (self._keys_by_path.get(path[: index + 1]) for index in range(self._max_length))
        conflict = self._keys_by_name.get(_normalize_name(key)) or self._keys_by_prefix.get(path)
        return conflict or next(filter(None, parents), None)


def _split_key(key: str) -> tuple[str, ...]:
    return tuple(filter(None, map(_normalize_name, _SEGMENT_SEPARATOR.split(key))))


def _normalize_name(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).upper().casefold().strip().lstrip("$")
    return _IGNORED_CHARACTERS.sub("", f"_{name[1:]}" if name.startswith(".") else name)
