"""Process conditions that need operator action. Each has a gauge and a status message."""

from collections.abc import Callable

from mesh_core.telemetry import metrics

_SOURCES: dict[tuple[str, str], Callable[[], str]] = {}


def register_alert(gauge: metrics.Gauge, component: str, get_message: Callable[[], str]) -> None:
    """Sets `gauge` to 1 while `get_message` returns a message (the cause and the fix)."""
    _SOURCES[gauge.name, component] = get_message
    name = f"{component} {gauge.name}"
    metrics.register_source(name, lambda: [(gauge, (component,), bool(get_message()))])


def get_messages() -> list[str]:
    return [message for get_message in _SOURCES.values() if (message := get_message())]
