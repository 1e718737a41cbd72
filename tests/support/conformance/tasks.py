"""The conformance suite's tools that run as tasks, and the extension's `tasks/*` methods."""

import asyncio
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tests.support.conformance.content import build_text_block
from tests.support.conformance.input_required import (
    InputSequence,
    build_capability_error,
    build_elicitation_request,
    get_client_capabilities,
)
from tests.support.upstream import Result, RpcError, current_request

EXTENSION = "io.modelcontextprotocol/tasks"


@dataclass
class UpstreamTask:
    tool: str
    arguments: dict
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    created_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    # The status, with its `result` or `error`.
    state: dict = field(default_factory=lambda: {"status": "working"})
    unanswered: dict = field(default_factory=dict)
    responses: dict = field(default_factory=dict)
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    runner: asyncio.Task | None = None

    def describe(self):
        return {
            "taskId": self.id,
            "createdAt": self.created_at,
            "lastUpdatedAt": datetime.now(UTC).isoformat(),
            "ttlMs": 600_000,
            "pollIntervalMs": 100,
            **self.state,
        }

    async def run(self, function):
        try:
            self.state = {"status": "completed", "result": await function(self)}
        except RpcError as error:
            details = {"code": error.code, "message": error.message}
            self.state = {"status": "failed", "error": details}

    async def request_input(self, **requests):
        self.unanswered = requests
        self.state = {"status": "input_required", "inputRequests": self.unanswered}
        await self.answered.wait()

    def add_responses(self, responses):
        for key in responses.keys() & self.unanswered.keys():
            self.responses[key] = responses[key]
            del self.unanswered[key]
        if self.state["status"] == "input_required" and not self.unanswered:
            self.state = {"status": "working"}
            self.answered.set()

    def cancel(self):
        if self.runner.cancel():
            self.state = {"status": "cancelled"}


def add_task_fixtures(upstream):
    """Returns the dict of the `UpstreamTask`s that the tools create, by id."""
    tasks = {}
    _add_task_methods(upstream, tasks)
    name_sequence = InputSequence({"user_name": build_elicitation_request("name")})

    def start_task(function):
        _require_extension()
        task = UpstreamTask(current_request().name, current_request().arguments)
        tasks[task.id], task.runner = task, asyncio.create_task(task.run(function))
        return Result({"resultType": "task", **task.describe()})

    @upstream.add_tool
    async def greet(name: str):
        return f"Hello, {name}!"

    @upstream.add_tool
    async def slow_compute(seconds: float, label: str = ""):
        async def compute_result(_):
            await asyncio.sleep(seconds)
            return _build_result(f"Computed {label}.")

        return start_task(compute_result) if _has_extension() else Result(await compute_result(0))

    @upstream.add_tool
    async def failing_job():
        async def return_error(_):
            return _build_result("The job failed.", isError=True)

        return start_task(return_error)

    @upstream.add_tool
    async def protocol_error_job():
        async def raise_error(_):
            raise RpcError(-32603, "The job crashed.")

        return start_task(raise_error)

    @upstream.add_tool
    async def confirm_delete(filename: str):
        async def request_confirmation(task):
            await task.request_input(confirm=build_elicitation_request("confirm", "boolean"))
            return _build_result(f"{filename}: {task.responses}")

        return start_task(request_confirmation)

    @upstream.add_tool
    async def multi_input():
        async def request_two_inputs(task):
            request = build_elicitation_request("name")
            await task.request_input(first=request, second=request)
            return _build_result(str(task.responses))

        return start_task(request_two_inputs)

    @upstream.add_tool
    async def test_tool_with_task():
        if result := name_sequence.get_next_result():
            return Result(result)
        name = current_request().params["inputResponses"]["user_name"]["content"]["name"]

        async def build_greeting(_):
            return _build_result(f"Hello, {name}!")

        return start_task(build_greeting)

    return tasks


def _add_task_methods(upstream, tasks):
    def find_task(params):
        _require_extension()
        if current_request().headers.get("Mcp-Name") != params["taskId"]:
            raise RpcError(-32020, "Mcp-Name differs from taskId.")
        if params["taskId"] not in tasks:
            raise RpcError(-32602, "The task is unknown.")
        return tasks[params["taskId"]]

    async def get_task(params):
        return {"resultType": "complete", **find_task(params).describe()}

    async def update_task(params):
        find_task(params).add_responses(params["inputResponses"])
        return {"resultType": "complete"}

    async def cancel_task(params):
        find_task(params).cancel()
        return {"resultType": "complete"}

    async def discover_server(_):
        result = await upstream.build_handshake_result()
        result["capabilities"]["extensions"] = {EXTENSION: {}}
        return result

    upstream.handlers |= {
        "server/discover": discover_server,
        "tasks/get": get_task,
        "tasks/update": update_task,
        "tasks/cancel": cancel_task,
    }


def _has_extension():
    return EXTENSION in get_client_capabilities().get("extensions", {})


def _require_extension():
    if not _has_extension():
        raise build_capability_error(extensions={EXTENSION: {}})


def _build_result(text, **fields):
    return {"resultType": "complete", "content": [build_text_block(text)], **fields}
