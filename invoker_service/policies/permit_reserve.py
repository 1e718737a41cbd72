"""Spare permits for a caller or tool that would otherwise wait behind another's slow calls."""

from collections import Counter

from mesh_core.model.policy import RESERVED_PERMITS


class PermitReserve:
    """Counts the permits that each caller and each tool holds, borrowed ones included."""

    def __init__(self) -> None:
        self.is_enabled = False
        self.borrowed_count = 0
        self._by_caller: dict[str, int] = {}
        self._by_tool: dict[str, int] = {}
        self._borrowers: Counter[tuple[str, str]] = Counter()

    def record_acquire(self, caller: str, tool: str) -> None:
        self._by_caller[caller] = self._by_caller.get(caller, 0) + 1
        self._by_tool[tool] = self._by_tool.get(tool, 0) + 1

    def record_release(self, caller: str, tool: str) -> None:
        _decrement_count(self._by_caller, caller)
        _decrement_count(self._by_tool, tool)
        if self.borrowed_count and (caller, tool) in self._borrowers:
            _decrement_count(self._borrowers, (caller, tool))
            self.borrowed_count -= 1

    def try_borrow(self, caller: str, tool: str) -> bool:
        """A borrower must hold fewer permits than remain, so that it leaves some to the next."""
        free_count = RESERVED_PERMITS - self.borrowed_count if self.is_enabled else 0
        for counts, key in (self._by_caller, caller), (self._by_tool, tool):
            held_count = counts.get(key, 0)
            if held_count < free_count and _is_outnumbered(counts, held_count):
                self._borrowers[caller, tool] += 1
                self.borrowed_count += 1
                return True
        return False


def _is_outnumbered(counts: dict[str, int], held_count: int) -> bool:
    """Whether another key holds every permit, or at least two more than `held_count`."""
    return (len(counts) == 1 and not held_count) or max(counts.values(), default=0) > held_count + 1


def _decrement_count[K](counts: dict[K, int], key: K) -> None:
    if count := counts[key] - 1:
        counts[key] = count
    else:
        del counts[key]
