"""A request to run one tool."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.input_requests import CallerInput
from mesh_core.model.principal import Principal
from mesh_core.model.task import TaskMode


class Notice(NamedTuple):
    """A running tool's MCP notification. `params` excludes any progress token."""

    kind: Literal["progress", "message"]
    params: JsonObject


class SendRecorder(Protocol):
    """Records whether a call may have run. Its methods run on the invoker's event loop."""

    async def before_send(self) -> None:
        """Awaited before each attempt. Raising `MeshError` fails the attempt without sending it."""

    def on_attempt_not_run(self) -> None:
        """Called after an attempt that passed `before_send` and did not run the tool."""


@dataclass(slots=True)
class Call:
    tool: str
    # A parsed object, or the raw JSON bytes as received.
    arguments: JsonObject | bytes
    principal: Principal
    id: str = ""
    # The caller's deadline, as a `time.monotonic` value.
    deadline: float | None = None
    idempotency_key: str = ""
    use_cache: bool = False
    validate: bool = True
    # Requests a `Report` with the outcome.
    explain: bool = False
    # W3C trace context: `traceparent` and `tracestate`.
    trace: dict[str, str] | None = None
    # MCP `_meta` entries to forward to the upstream.
    meta: JsonObject | None = None
    # The minimum MCP log level to send to `listener`. Empty disables log notifications.
    log_level: str = ""
    # Must not block.
    listener: Callable[[Notice], None] | None = None
    # The caller is in-process, and receives a Python tool's result unserialized.
    native: bool = False
    # Waits for rate limits, queue space and recovery up to the deadline, in place of `max_wait`
    # and `recovery_timeout`.
    waits_until_deadline: bool = False
    # Set by a server. Whether the call's cancellation is caused by its caller's disconnect, which a
    # call with an `idempotency_key` survives.
    is_disconnected: Callable[[], bool] | None = None
    # An earlier copy of this call may have run. It runs only if its tool is repeatable. Otherwise
    # it gets the outcome recorded for `idempotency_key`, or else `outcome_unknown`.
    may_have_run: bool = False
    # None if the caller can answer no input request.
    input: CallerInput | None = None
    task_mode: TaskMode = TaskMode.NEVER
    # Only for an in-process invoker's `invoke`, and a call without `input` or `task_mode`.
    send_recorder: SendRecorder | None = None
