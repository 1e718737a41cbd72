"""Polls a task of the tasks extension until it ends or requests input."""

import msgspec

from invoker_service.backends.mcp import messages
from invoker_service.backends.mcp.messages import McpRequestError, Message
from invoker_service.backends.mcp.results import build_outcome, reject_interim_result
from invoker_service.backends.mcp.stateless_input import check_requests, check_responses
from invoker_service.backends.mcp.task_client import TaskClient, TaskStatus
from invoker_service.context import CallContext
from invoker_service.suspension import Continuation, Suspended, suspend_request
from mesh_core.model.input_requests import InputResponses
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason

TASK_RESULT_TYPE = "task"


class ExtensionTask:
    def __init__(self, client: TaskClient) -> None:
        self.client = client
        # A poll may still list a request after its response was accepted.
        self._answered_keys: set[str] = set()

    async def run(
        self,
        context: CallContext,
        *,
        creation: TaskStatus | None = None,
        responses: InputResponses | None = None,
    ) -> Outcome:
        client, outcome = self.client, None
        try:
            if creation:
                await client.report_creation(creation)
            outcome = await self._poll_task(context, responses or {})
        except McpRequestError as error:
            outcome = error.failure
        finally:
            if not isinstance(outcome, Suspended):
                client.close()
        return client.redact_failure(outcome) if isinstance(outcome, Failure) else outcome

    async def _poll_task(self, context: CallContext, responses: InputResponses) -> Outcome:
        client = self.client
        if responses:
            if failure := check_responses(client.upstream.name, responses):
                return failure
            await client.send_responses(responses)
            self._answered_keys.update(responses)
        while True:
            status = await client.get_status()
            if not client.is_running:
                return _build_final_outcome(client.upstream.name, status)
            pending = (status.input_requests or {}).items()
            if requests := {key: each for key, each in pending if key not in self._answered_keys}:
                continuation = Continuation(
                    client.address, client.task_id, self, abandon=client.close
                )
                failure = check_requests(client.upstream, requests, context)
                return failure or suspend_request(requests, continuation)
            await client.wait_for_next_poll()


def decode_creation(upstream: str, data: bytes) -> TaskStatus | Failure:
    try:
        return msgspec.json.decode(data, type=TaskStatus)
    except ValueError as error:
        return messages.build_parse_failure(upstream, error)


def _build_final_outcome(upstream: str, status: TaskStatus) -> Outcome:
    if status.status == "completed":
        outcome = build_outcome(upstream, Message(result=status.result))
        return reject_interim_result(upstream, outcome)
    if status.error:
        return messages.build_rpc_failure(upstream, status.error)
    message = f"The task of upstream {upstream!r} ended as {status.status!r}."
    message += f" {status.status_message}" if status.status_message else ""
    steps = ("Check its effect before calling it again.",)
    return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, steps)
