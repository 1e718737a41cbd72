"""The experimental tasks of version 2025-11-25, for a tool that cannot be called without one.

`tasks/result` blocks until the task ends, and carries its input requests. Polls only give progress.
"""

import asyncio
import contextlib
from functools import partial

import msgspec

from invoker_service.backends.mcp.input_channel import InputChannel
from invoker_service.backends.mcp.messages import RELATED_TASK_KEY, McpRequestError, Message
from invoker_service.backends.mcp.results import build_outcome
from invoker_service.backends.mcp.session import Session
from invoker_service.backends.mcp.task_client import TaskClient, TaskStatus
from mesh_core.model.outcome import Failure, Fault, McpResult, Outcome
from mesh_core.model.tool import ToolSpec

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _CreationResult(msgspec.Struct):
    task: TaskStatus


def requires_task(tool: ToolSpec) -> bool:
    members = tool.config.get("mcp")
    execution = members.get("execution") if isinstance(members, dict) else None
    return isinstance(execution, dict) and execution.get("taskSupport") == "required"


def find_creation(outcome: Outcome) -> TaskStatus | None:
    """Returns None unless `outcome` is a `CreateTaskResult`. A server may ignore `task`."""
    if not isinstance(outcome, Failure) and isinstance(outcome.result, McpResult):
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(outcome.result.json, type=_CreationResult).task
    return None


async def wait_for_result(
    client: TaskClient, channel: InputChannel, creation: TaskStatus | None
) -> Outcome:
    """`creation` is None for a task that an earlier invoker process has started."""
    channel.task_id, poller = client.task_id, None
    try:
        await (client.report_creation(creation) if creation else client.get_status())
        poller = asyncio.create_task(_poll_status(client))
        response = await client.retry_request(partial(_request_result, client, channel))
        client.is_running = False
        if isinstance(response, McpRequestError):
            raise response
        outcome = build_outcome(client.upstream.name, _remove_task_id(response))
    except McpRequestError as error:
        outcome = error.failure
    finally:
        if poller:
            poller.cancel()
        client.close()
    return client.redact_failure(outcome) if isinstance(outcome, Failure) else outcome


async def _poll_status(client: TaskClient) -> None:
    with contextlib.suppress(McpRequestError):
        while client.is_running:
            await client.wait_for_next_poll()
            await client.get_status()


async def _request_result(
    client: TaskClient, channel: InputChannel, session: Session
) -> Message | McpRequestError:
    """Returns the task's own error, and raises one for which the request should be retried."""
    router = session.transport.input_router
    if is_new_session := not router.has_channel(channel):
        # In a new session, the error for an unknown task would pass for the task's own.
        await client.get_status()
    try:
        return await session.request("tasks/result", {"taskId": client.task_id}, channel.context)
    except McpRequestError as error:
        failure = error.failure
        if failure.fault is not Fault.ANSWERED or "status_code" in (failure.details or ()):
            raise
        return error
    finally:
        if is_new_session:
            router.refusals.pop(id(channel.context), None)


def _remove_task_id(response: Message) -> Message:
    """The id means nothing to the caller."""
    with contextlib.suppress(KeyError, ValueError):
        members = _decode_members(response.result)
        meta = _decode_members(members.pop("_meta"))
        del meta[RELATED_TASK_KEY]
        result = msgspec.json.encode({**members, **({"_meta": meta} if meta else {})})
        return msgspec.structs.replace(response, result=msgspec.Raw(result))
    return response
