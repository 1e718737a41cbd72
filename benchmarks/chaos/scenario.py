"""The definition of a scenario, and of its results."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import NamedTuple

MESH, FASTMCP, HAPROXY = GATEWAYS = ("Mesh", "FastMCP + retries", "HAProxy")


class Batch(Enum):
    """Scenarios of one batch run concurrently, so together they must not saturate the CPU."""

    # Runs for minutes, concurrently with the next two.
    BACKGROUND = auto()
    RECOVERY = auto()
    OVERLOAD = auto()
    ISOLATION = auto()
    BURSTS = auto()
    RANDOM_FAILURES = auto()
    THROUGHPUT = auto()
    # Each scenario runs alone, on one gateway at a time.
    EXCLUSIVE = auto()


class ScenarioResult(NamedTuple):
    """One table cell. `meets_target` is used only for the mesh."""

    title: str
    target: str
    meets_target: bool
    text: str
    # The panel title, bar value and bar text, if this row is in the chart.
    chart: tuple[str, float, str] | None = None


@dataclass
class Scenario:
    # Takes a `Trial` and `parameters`, and yields `ScenarioResult`s.
    measure: Callable
    batch: Batch
    _: KW_ONLY
    # The name's suffix, for scenarios that share `measure`.
    variant: str = ""
    parameters: dict = field(default_factory=dict)
    # The `Faults` with which each upstream process starts.
    faults: dict = field(default_factory=dict)
    replicas: int = 1
    # The processes are different upstreams, rather than replicas of one.
    distinct_upstreams: bool = False
    # The gateway starts the upstream as a subprocess.
    uses_stdio: bool = False
    # Nothing listens on the upstream's port, from before the gateway starts.
    is_unreachable: bool = False
    # With 2 or more, each caller of the mesh has its own API key.
    callers: int = 1
    # If set, the mesh has a second, identical upstream with this fixed `max_concurrency`.
    baseline_limit: int | None = None
    # The mesh's policy, and the closest features of each peer.
    policy: dict = field(default_factory=dict)
    middleware_options: dict = field(default_factory=dict)
    haproxy_directives: tuple[str, ...] = ()
    # The peers that lack a feature that the scenario needs.
    unsupported_gateways: tuple[str, ...] = ()

    @property
    def name(self):
        name = self.measure.__name__.removeprefix("measure_")
        return f"{name}_{self.variant}" if self.variant else name


def format_delay(state, seconds, timeout):
    """`seconds` is None if `state` was not reached within `timeout`."""
    return (
        f"not {state} within {timeout} s" if seconds is None else f"{state} after {seconds:.1f} s"
    )
