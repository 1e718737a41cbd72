"""The invoker protocol: runs tool calls, and lists and searches the available tools."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.call import Call
from mesh_core.model.input_requests import CallerInput, InputResponses
from mesh_core.model.outcome import Outcome
from mesh_core.model.principal import Principal
from mesh_core.model.status import Status
from mesh_core.model.task import TaskInfo
from mesh_core.model.tool import ToolConfig

# Mesh-specific methods for `Invoker.forward`. The result is `{"instructions": text}`.
INSTRUCTIONS_METHOD = "toolmesh/instructions"
# Resolves `{"name": name}`, an alias or an app's unprefixed name, to `{"name": full_name}`.
RESOLVE_TOOL_METHOD = "toolmesh/resolveTool"


class ToolList(msgspec.Struct, frozen=True):
    # Equal on every invoker that exposes the same tools, resources and prompts.
    version: str
    # Tool configs, sorted by name. Each has a `category`.
    tools: Sequence[ToolConfig]


class SearchResult[Config = ToolConfig](msgspec.Struct, frozen=True):
    total: int
    # Tool configs, in descending order of relevance.
    tools: Sequence[Config]


class Invoker(Protocol):
    """Implemented by the service and by its gRPC client.

    `invoke` and `forward` return their failures; the other methods raise `MeshError`.
    """

    async def invoke(self, call: Call) -> Outcome:
        """Runs a tool, by full or portable name. Cancelling the coroutine cancels the call.

        `call.input` allows the outcome `InputRequired`, and `call.task_mode` allows `TaskCreated`.
        """

    async def forward(
        self,
        method: str,
        params: JsonObject,
        principal: Principal,
        caller_input: CallerInput | None = None,
    ) -> Outcome:
        """Handles an MCP resource, prompt or completion request. The result is an `McpResult`.

        A JSON-RPC error is a failure with its `code`, and any `data`, in `details`.
        """

    async def answer_input(
        self, state: str, responses: InputResponses, principal: Principal
    ) -> None:
        """Answers an `InputRequired` without continuing its call. Raises `NotFoundError`."""

    async def get_task(self, task_id: str, principal: Principal, *, wait: float = 0) -> TaskInfo:
        """Waits up to `wait` seconds while the task is `working`.

        Each task method raises `NotFoundError` for an unknown, expired or other principal's task.
        """

    async def list_tasks(self, principal: Principal) -> Sequence[TaskInfo]:
        """Returns the principal's tasks, newest first, without their outcomes."""

    async def update_task(
        self, task_id: str, responses: InputResponses, principal: Principal
    ) -> None:
        """Answers some of `TaskInfo.input_requests`. Other keys are ignored."""

    async def cancel_task(self, task_id: str, principal: Principal) -> None:
        """Does nothing if the task has ended."""

    async def list(self, principal: Principal) -> ToolList: ...

    async def search(
        self,
        query: str,
        principal: Principal,
        *,
        limit: int = 10,
        offset: int = 0,
        categories: Sequence[str] = (),
    ) -> SearchResult: ...

    async def get_status(self, principal: Principal) -> Status: ...

    def watch_versions(self) -> AsyncIterator[str]:
        """Yields the current `ToolList.version`, and then each new version."""

    async def close(self) -> None: ...
