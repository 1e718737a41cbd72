"""The idempotency keys that this process has claimed, from which lost records are restored."""

from collections import OrderedDict

# About 8 MiB.
MAX_ENTRIES = 20_000


class ClaimJournal:
    def __init__(self) -> None:
        # Each key's argument digest and the Unix time of its last use, oldest first.
        self._entries: OrderedDict[str, tuple[str, float]] = OrderedDict()
        # The Unix time of the last use of any evicted key.
        self.last_evicted_use = 0.0

    @property
    def last_use(self) -> float:
        _, used_at = next(reversed(self._entries.values()), ("", self.last_evicted_use))
        return used_at

    def add(self, key: str, arguments: str, now: float) -> None:
        self._entries[key] = arguments, now
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_ENTRIES:
            _, (_, self.last_evicted_use) = self._entries.popitem(last=False)

    def touch(self, key: str, now: float) -> None:
        """Updates the last use of `key`, whose entry may have been evicted during a long call."""
        if entry := self._entries.get(key):
            self.add(key, entry[0], now)
        else:
            self.last_evicted_use = now

    def remove(self, key: str) -> None:
        self._entries.pop(key, None)

    def list_claims(self, since: float) -> list[tuple[str, str]]:
        """Returns the key and argument digest of each claim that was used after `since`."""
        entries = self._entries.items()
        return [(key, digest) for key, (digest, used_at) in entries if used_at > since]
