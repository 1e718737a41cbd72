"""The backend interface. A backend sends calls to one endpoint of one upstream."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from invoker_service.backends.subprocess_limit import SubprocessLimit
from invoker_service.context import CallContext, Handler
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.tool import ToolConfig, ToolSpec
from mesh_core.model.upstream import UpstreamSpec

# Not a `lazy` import: the dataclass decorator would resolve it immediately.
if TYPE_CHECKING:
    from mesh_core.runtime.http_client import HttpPool

# The MCP client capabilities for every input request that an invoker can relay.
ALL_INPUT_CAPABILITIES: JsonObject = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}},
    "roots": {},
}


@dataclass(frozen=True, slots=True)
class BackendContext:
    """The constructor argument of every backend."""

    # Read only its connection settings: a backend outlives changes to policies and prefixes.
    upstream: UpstreamSpec
    # A URL, which may contain secret references, or a label if the endpoint has no URL.
    address: str
    # A getter, so that aiohttp is imported only when it is needed.
    get_http_pool: Callable[[], HttpPool]
    # Called when the upstream's lists may have changed: after a notification or a reconnection.
    on_change: Callable[[], None]
    # Authenticates to a bridge's tunnel routes. Set only for a tunnel agent's endpoints.
    service_key: str = ""
    # Called before each send with the id of the session that stores the caller's state, or an empty
    # string. Returns a `Failure` if the call must not be sent.
    check_state: Callable[[CallContext, str], Failure | None] = lambda _context, _session_id: None
    # Shared by all backends of an invoker.
    subprocess_limit: SubprocessLimit = field(default_factory=SubprocessLimit)
    # The most that this invoker's callers can answer. Handshakes and discovery declare it.
    input_capabilities: JsonObject = field(default_factory=ALL_INPUT_CAPABILITIES.copy)


class Backend(ABC):
    """Constructors must do no I/O and must not need an event loop."""

    # The tail of the subprocess's stderr.
    stderr = ""

    @property
    def is_busy(self) -> bool:
        """Whether a request is open. One that waits for input is open between attempts."""
        return False

    @abstractmethod
    def bind(self, tool: ToolSpec) -> Handler:
        """Returns a handler that makes exactly one attempt and classifies a failure as a `Fault`.

        Cancellation propagates to the upstream. Raises `ConfigError` for an invalid config.
        """

    async def probe(self, tenant: str) -> Failure | None:
        """Sends a request that runs no tool, in the session of `tenant`. Returns its failure."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Closes sessions and terminates subprocesses."""


@dataclass(frozen=True, slots=True)
class LocalTool:
    """A tool that runs in this process and is its own upstream."""

    config: ToolConfig
    backend: Backend
    # If true, it blocks a thread, so it may run on the caller's thread and cannot be cancelled.
    blocking: bool
    # Changes with the tool's code, which invalidates cached results. Called only when caching.
    version: Callable[[], str] = str
    # Computes a custom cache key from the arguments. None uses the arguments themselves.
    cache_key: Callable[[JsonObject], str] | None = None
    # Returns the cache TTL of a result, in seconds. None selects the default TTL.
    cache_ttl: Callable[[object], float | None] | None = None


def build_too_large_failure(upstream: str, error: TooLargeError) -> Failure:
    message = f"The response of upstream {upstream!r} is {error}."
    return Failure(Reason.TOO_LARGE, message, Fault.ANSWERED, ("Request less data.",))
