"""Limits the number of stdio subprocesses in one invoker, since each caller has its own."""

from collections.abc import Callable
from typing import Protocol

from mesh_core.errors import ConfigError
from mesh_core.model.outcome import Failure, Reason
from mesh_core.settings import Setting

_DEFAULT_MAX_SUBPROCESSES = 256


class _Session(Protocol):
    @property
    def is_broken(self) -> bool: ...
    @property
    def eviction_order(self) -> tuple[bool, float] | None: ...


class SubprocessLimit:
    """Raises `ConfigError` if the environment variable is not a positive integer."""

    def __init__(self) -> None:
        setting = Setting.MAX_SUBPROCESSES
        value = setting.read(str(_DEFAULT_MAX_SUBPROCESSES))
        if not value.isdecimal() or int(value) < 1:
            raise ConfigError(f"{setting} must be a positive integer, not {value[:40]!r}.")
        self._max_count = int(value)
        # Maps each session to the callback that stops its subprocess.
        self._stop_callbacks: dict[_Session, Callable[[], object]] = {}

    def acquire(self, session: _Session, stop: Callable[[], object]) -> bool:
        """At the limit, stops the least recently used idle subprocess. False if all are busy."""
        self._stop_callbacks = {s: f for s, f in self._stop_callbacks.items() if not s.is_broken}
        if len(self._stop_callbacks) >= self._max_count:
            idle_sessions = {s: order for s in self._stop_callbacks if (order := s.eviction_order)}
            if not idle_sessions:
                return False
            self._stop_callbacks.pop(min(idle_sessions, key=idle_sessions.__getitem__))()
        self._stop_callbacks[session] = stop
        return True

    def build_overload_failure(self, upstream: str) -> Failure:
        cause = f"all {self._max_count} subprocesses that this invoker may run are busy"
        message = f"Upstream {upstream!r} cannot start: {cause}. This call was not sent."
        next_step = f"Try again later, or increase {Setting.MAX_SUBPROCESSES}."
        return Failure(Reason.OVERLOADED, message, next_steps=(next_step,))
