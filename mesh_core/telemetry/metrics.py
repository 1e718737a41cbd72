"""Lock-free metrics, since prometheus-client's lock and label lookup would slow each call."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from mesh_core.model.outcome import Failure, Outcome

Labels = tuple[str, ...]
OTHER = "other"


@dataclass(slots=True, eq=False)
class Metric:
    """Create each metric once, at import time. Its name gets the prefix `toolmesh_`."""

    name: str
    help: str
    labels: Labels = ()

    def __post_init__(self) -> None:
        METRICS.append(self)


@dataclass(slots=True, eq=False)
class Counter(Metric):
    values: defaultdict[Labels, int] = field(default_factory=lambda: defaultdict(int))

    def add(self, *labels: str) -> None:
        self.values[labels] += 1


@dataclass(slots=True, eq=False)
class Histogram(Metric):
    bounds: Sequence[float] = ()
    # A count for each bound, an overflow count, then the sum.
    values: dict[Labels, list[float]] = field(default_factory=dict)

    def observe(self, value: float, *labels: str) -> None:
        if not (buckets := self.values.get(labels)):
            buckets = self.values.setdefault(labels, [0] * (len(self.bounds) + 2))
        buckets[bisect_left(self.bounds, value)] += 1
        buckets[-1] += value


@dataclass(slots=True, eq=False)
class Gauge(Metric):
    """A metric whose values are read at each scrape from a `register_source` callback."""


GaugeSample = tuple[Gauge, Labels, float]

METRICS: list[Metric] = []
SOURCES: dict[str, Callable[[], Iterable[GaugeSample]]] = {}


class BoundedLabel(dict[str, str]):
    """Maps the first `limit` distinct names to themselves, and later ones to `other`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def __missing__(self, name: str) -> str:
        return self.setdefault(name, name) if len(self) < self._limit else OTHER


HTTP_REQUESTS = Counter("http_requests", "HTTP requests to the bridge.", ("route", "status"))
BRIDGE_CALLS = Counter("bridge_calls", "Tool calls from MCP clients, by outcome.", ("outcome",))
RPCS = Counter("rpcs", "Requests to the registry's gRPC service.", ("method", "code"))

# Not `service`: the Prometheus Operator puts a label of that name on every series.
_LABELS = ("component",)
_REVISION = Gauge("config_revision", "The registry revision in use.", _LABELS)
_DEPENDENCY = Gauge(
    "dependency_up", "1 while a service can reach the dependency.", (*_LABELS, "dependency")
)
CONFIG_RETAINED = Gauge(
    "config_held", "1 while the registry's database is older than the config in use.", _LABELS
)
IDEMPOTENCY_UNAVAILABLE = Gauge(
    "idempotency_unavailable", "1 while calls with an idempotency key are rejected.", _LABELS
)


def get_outcome_label(outcome: Outcome | None) -> str:
    """Returns `ok`, a failure's reason, or `cancelled` for None."""
    if isinstance(outcome, Failure):
        return outcome.reason.value
    return "cancelled" if outcome is None else "ok"


def register_source(name: str, source: Callable[[], Iterable[GaugeSample]]) -> None:
    """Registers `source`, replacing any with that `name`. Scrapes call it on the event loop."""
    SOURCES[name] = source


def register_revision(service: str, get_revision: Callable[[], int]) -> None:
    register_source(f"{service} revision", lambda: [(_REVISION, (service,), get_revision())])


def register_dependency(service: str, dependency: str, is_up: Callable[[], bool]) -> None:
    labels = (service, dependency)
    register_source(f"{service} {dependency}", lambda: [(_DEPENDENCY, labels, is_up())])
