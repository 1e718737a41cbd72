"""The MCP tasks extension: converts a `TaskInfo` to a result, and serves the `tasks/` methods."""

import time
from datetime import UTC, datetime

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    INVALID_PARAMS,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
)

from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.capabilities import has_capability
from mcp_bridge.tools.links import record_links
from mcp_bridge.tools.results import Fields, build_tool_result, set_envelope_fields
from mcp_bridge.tools.rpc_errors import get_error_code, translate_rpc_error
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import NotFoundError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.input_requests import InputResponses
from mesh_core.model.outcome import Failure, Success
from mesh_core.model.task import TaskInfo, TaskState

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
TASK_METHODS = ("tasks/get", "tasks/update", "tasks/cancel")

# Within these bounds, polling delays a result by at most this fraction of the task's duration.
_POLL_INTERVAL_FRACTION = 0.1
_MIN_POLL_INTERVAL_SECONDS, _MAX_POLL_INTERVAL_SECONDS = 0.5, 5.0


class _TaskParams(msgspec.Struct, rename="camel"):
    task_id: str


class _UpdateParams(_TaskParams):
    input_responses: InputResponses


class TaskHandler:
    def __init__(self, invoker: Invoker, server_info: JsonObject, *, wraps_lists: bool) -> None:
        """`wraps_lists` is as in `build_tool_result`."""
        self._invoker = invoker
        self._server_info = server_info
        self._wraps_lists = wraps_lists

    async def handle(self, method: str, params: JsonObject, context: RequestContext) -> Fields:
        """Raises `MCPError` or `MeshError`."""
        if not declares_tasks(params):
            raise MCPError(
                MISSING_REQUIRED_CLIENT_CAPABILITY,
                f"{method} requires the extension {TASKS_EXTENSION} in the client's capabilities.",
                {"requiredCapabilities": {"extensions": {TASKS_EXTENSION: {}}}},
            )
        try:
            if method == "tasks/update":
                update = _parse_params(params, _UpdateParams)
                responses = update.input_responses
                await self._invoker.update_task(update.task_id, responses, context.principal)
                return {}
            task_id = _parse_params(params, _TaskParams).task_id
            if method == "tasks/cancel":
                await self._invoker.cancel_task(task_id, context.principal)
                return {}
            task = await self._invoker.get_task(task_id, context.principal)
        except NotFoundError as error:
            raise MCPError(INVALID_PARAMS, str(error)) from None
        return _build_task_fields(task) | await self._build_payload(task, context)

    async def _build_payload(self, task: TaskInfo, context: RequestContext) -> Fields:
        if task.state is TaskState.INPUT_REQUIRED:
            return {"inputRequests": task.input_requests}
        if (outcome := task.outcome) is None:
            return {}
        if isinstance(outcome, Failure) and _has_rpc_error(task):
            error = translate_rpc_error(outcome, "tools/call", context).error
            return {"error": error.model_dump(exclude_none=True), "statusMessage": error.message}
        # The invoker that serves reads may not be the process that ran the task.
        outcome = await record_links(self._invoker, outcome, task.tool, context.principal)
        # A success has a report only if its call requested one, or if it is stale.
        explain = isinstance(outcome, Success)
        result = build_tool_result(outcome, explain=explain, wrap_lists=self._wraps_lists)
        return {"result": set_envelope_fields(result, "tools/call", self._server_info)}


def declares_tasks(params: JsonObject) -> bool:
    """`params` must be those of a valid stateless request."""
    capabilities = params["_meta"][CLIENT_CAPABILITIES_META_KEY]
    return bool(capabilities) and has_capability(capabilities, "extensions", TASKS_EXTENSION)


def build_task_created_result(task: TaskInfo) -> Fields:
    return {"resultType": "task"} | _build_task_fields(task)


def _build_task_fields(task: TaskInfo) -> Fields:
    interval = (time.time() - task.created_at) * _POLL_INTERVAL_FRACTION
    interval = min(max(interval, _MIN_POLL_INTERVAL_SECONDS), _MAX_POLL_INTERVAL_SECONDS)
    fields = {
        "taskId": task.id,
        "status": _get_status(task),
        "createdAt": _format_time(task.created_at),
        "lastUpdatedAt": _format_time(task.updated_at),
        # Counted from creation. A task does not expire before it ends.
        "ttlMs": int((task.expires_at - task.created_at) * 1000) if task.expires_at else None,
        "pollIntervalMs": int(interval * 1000),
    }
    has_message = task.message and not task.state.is_final
    return fields | {"statusMessage": task.message} if has_message else fields


def _get_status(task: TaskInfo) -> str:
    if task.state in (TaskState.SUCCEEDED, TaskState.FAILED):
        return "failed" if _has_rpc_error(task) else "completed"
    return task.state.value


def _has_rpc_error(task: TaskInfo) -> bool:
    """The status `failed` is reserved for this. Any other failure is a result with `isError`."""
    return isinstance(task.outcome, Failure) and get_error_code(task.outcome) is not None


def _format_time(timestamp: float) -> str:
    text = datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")
    return text.replace("+00:00", "Z")


def _parse_params[T](params: JsonObject, params_type: type[T]) -> T:
    try:
        return msgspec.convert(params, params_type)
    except msgspec.ValidationError as error:
        raise MCPError(INVALID_PARAMS, f"Invalid params: {error}.") from None
