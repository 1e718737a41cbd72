"""Looks up values by string prefix, so that templates are not compared with every other one."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator


class PrefixIndex[T]:
    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._values: dict[str, list[T]] = {}
        for key, value in entries:
            self._values.setdefault(key, []).append(value)
        self._keys = sorted(self._values)
        self._key_lengths = sorted(set(map(len, self._keys)))

    def find_prefixes(self, text: str) -> Iterator[T]:
        """Yields the values whose key is a prefix of `text`."""
        for length in self._key_lengths:
            if length > len(text):
                return
            yield from self._values.get(text[:length], ())

    def find_extensions(self, prefix: str) -> Iterator[T]:
        """Yields the values whose key starts with `prefix`."""
        for index in range(bisect_left(self._keys, prefix), len(self._keys)):
            if not self._keys[index].startswith(prefix):
                return
            yield from self._values[self._keys[index]]
