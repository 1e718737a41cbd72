"""What the sessions of one endpoint have shown about its input requests."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class InputHistory:
    # The tools that have sent a request which did not identify its call.
    requesting_tools: set[str] = field(default_factory=set)
    # The server has exited after a refusal of one of these, so it is no longer declared.
    fatal_capabilities: set[str] = field(default_factory=set)
    # Whether the server requests roots on its own, after a handshake. None until that is known.
    requests_roots_at_start: bool | None = None
