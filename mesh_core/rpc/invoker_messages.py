"""Converts calls and outcomes to and from protobuf messages."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, replace
lazy from google.protobuf import json_format

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, MeshError, TooLargeError
from mesh_core.limits import MAX_MESSAGE_BYTES, TOO_LARGE
from mesh_core.model.call import Call, Notice
from mesh_core.model.input_requests import CallerInput, InputRequired, InputResponses
from mesh_core.model.outcome import (
    Failure,
    Fault,
    JsonResult,
    McpResult,
    NativeResult,
    Outcome,
    Reason,
    Report,
    Success,
    get_failure_reason,
)
from mesh_core.model.principal import LOCAL, Principal
from mesh_core.model.status import Status
from mesh_core.model.task import TaskCreated, TaskInfo, TaskMode, TaskState
from mesh_core.rpc.channel_options import MAX_WIRE_BYTES
from mesh_core.runtime.message_buffer import MessageBuffer
from toolmesh.v1 import invoker_pb2 as pb
from toolmesh.v1.status_pb2 import StatusResponse

# Caps `timeout`, so that timers never receive infinity.
_MAX_TIMEOUT_SECONDS = 1e9
# An upper bound on the size that a frame adds to a request.
_ENVELOPE_BYTES = 1024
_TASK_MODES = {
    pb.TASK_MODE_UNSPECIFIED: TaskMode.NEVER,
    pb.TASK_MODE_IF_SLOW: TaskMode.IF_SLOW,
    pb.TASK_MODE_ALWAYS: TaskMode.ALWAYS,
}
_WIRE_TASK_MODES = {mode: value for value, mode in _TASK_MODES.items()}


def build_rejection_failure(error: MeshError) -> Failure:
    """Builds the failure for a call that reached no pipeline, or for a rejected API key."""
    reason = get_failure_reason(error)
    fault = Fault.UNREACHABLE if reason is Reason.UNAVAILABLE else Fault.REFUSED
    return Failure(reason, str(error), fault, report=Report())


def get_principal_field(principal: Principal) -> str:
    """Returns "" for `LOCAL`, which means the owner of the client's API key."""
    return "" if principal == LOCAL else principal.name


def build_request_message(call: Call) -> tuple[pb.InvokeRequest, int]:
    """Returns the request, without `timeout`, and its size. Raises `MeshError` if invalid."""
    try:
        arguments = call.arguments
        if not isinstance(arguments, bytes):
            arguments = jsonio.encode_exact(arguments)
        if len(arguments) <= MAX_MESSAGE_BYTES:
            request = _build_request(call, arguments)
            if (size := request.ByteSize()) <= MAX_WIRE_BYTES - _ENVELOPE_BYTES:
                return request, size
    except TooLargeError as error:
        raise TooLargeError(f"The arguments are {error}.") from None
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The call cannot be sent: {error}.") from None
    raise TooLargeError(f"The call is {TOO_LARGE}. Reduce the arguments, or pass a URL.")


def _build_request(call: Call, arguments: bytes) -> pb.InvokeRequest:
    return pb.InvokeRequest(
        tool=call.tool,
        arguments=arguments,
        id=call.id,
        principal=get_principal_field(call.principal),
        idempotency_key=call.idempotency_key,
        trace=call.trace,
        use_cache=bool(call.use_cache),
        skip_validation=not call.validate,
        explain=bool(call.explain),
        meta=jsonio.encode(call.meta) if call.meta else b"",
        log_level=call.log_level,
        wait_until_deadline=call.waits_until_deadline,
        may_have_run=call.may_have_run,
        input=build_input_message(call.input),
        task_mode=_WIRE_TASK_MODES[call.task_mode],
    )


def build_input_message(caller_input: CallerInput | None) -> pb.CallerInput | None:
    if caller_input is None:
        return None
    responses = caller_input.responses
    return pb.CallerInput(
        capabilities=jsonio.encode(caller_input.capabilities),
        state=replace_surrogates(caller_input.state),
        responses=b"" if responses is None else jsonio.encode(responses),
    )


def read_input(request: pb.InvokeRequest | pb.ForwardRequest) -> CallerInput | None:
    """Raises `MeshError`."""
    if not request.HasField("input"):
        return None
    message = request.input
    capabilities = read_json_object(message.capabilities or b"{}", "capabilities")
    responses = read_responses(message.responses) if message.responses else None
    return CallerInput(capabilities, message.state, responses)


def read_responses(data: bytes) -> InputResponses:
    responses = read_json_object(data, "responses")
    if not all(isinstance(response, dict) for response in responses.values()):
        raise ConfigError("Each value in `responses` must be a JSON object.")
    return responses


def read_call(
    request: pb.InvokeRequest, principal: Principal, listener: Callable[[Notice], None] | None
) -> Call:
    """Raises `MeshError` if `request.meta` is invalid."""
    deadline = None
    if request.HasField("timeout"):
        deadline = time.monotonic() + min(max(0.0, request.timeout), _MAX_TIMEOUT_SECONDS)
    return Call(
        request.tool,
        request.arguments or b"{}",
        principal,
        id=request.id,
        deadline=deadline,
        idempotency_key=request.idempotency_key,
        use_cache=request.use_cache,
        validate=not request.skip_validation,
        explain=request.explain,
        trace=_read_trace(trace) if (trace := request.trace) else None,
        meta=read_json_object(meta, "meta") if (meta := request.meta) else None,
        log_level=request.log_level,
        listener=listener,
        waits_until_deadline=request.wait_until_deadline,
        may_have_run=request.may_have_run,
        input=read_input(request),
        task_mode=_TASK_MODES.get(request.task_mode, TaskMode.NEVER),
    )


def _read_trace(trace: Mapping[str, str]) -> dict[str, str]:
    """Keeps only the W3C keys, since backends forward `trace` as headers or `_meta`."""
    return {key: trace[key] for key in ("traceparent", "tracestate") if key in trace}


def read_json_object(data: bytes, field: str) -> JsonObject:
    try:
        value = jsonio.decode(data)
    except TooLargeError as error:
        raise TooLargeError(f"`{field}` is {error}.") from None
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConfigError(f"`{field}` must be a JSON object.")
    return value


def get_result_json(outcome: Outcome) -> bytes:
    """Returns `b""` if `outcome` has no result."""
    result = outcome.result
    # Only a `native` call gets a native result, and no call over gRPC is one.
    assert not isinstance(result, NativeResult)
    return b"" if result is None else result.json


def get_outcome_size(outcome: Outcome) -> int:
    message = outcome.message if isinstance(outcome, Failure) else ""
    return len(get_result_json(outcome)) + len(message)


def enforce_size_limit(outcome: Outcome) -> Outcome:
    """Returns `outcome`, or a `TOO_LARGE` failure if it exceeds `MAX_MESSAGE_BYTES`."""
    if get_outcome_size(outcome) <= MAX_MESSAGE_BYTES:
        return outcome
    message = f"The tool ran, but its result is {TOO_LARGE}."
    failure = Failure(Reason.TOO_LARGE, message, Fault.ANSWERED, ("Request less data.",))
    return replace(
        failure,
        report=outcome.report or Report(attempts=1, possible_executions=1),
        warnings=outcome.warnings,
    )


def write_outcome(message: pb.Outcome, outcome: Outcome, result: bytes) -> None:
    """Populates `message` in place, to avoid a copy. `result` is the JSON, or its last chunk."""
    if isinstance(outcome.result, McpResult):
        message.mcp_result = result
    elif isinstance(outcome, InputRequired):
        message.input_required.requests = jsonio.encode(outcome.requests)
        message.input_required.state = outcome.state
    elif isinstance(outcome, TaskCreated):
        message.task.CopyFrom(build_task_message(outcome.task))
    elif outcome.result is not None:
        message.json_result = result
    if outcome.report:
        message.report.CopyFrom(pb.Report(**asdict(outcome.report)))
    if outcome.warnings:
        message.warnings.extend(map(replace_surrogates, outcome.warnings))
    if isinstance(outcome, Failure):
        failure = pb.Failure(
            reason=outcome.reason,
            message=replace_surrogates(outcome.message),
            fault=outcome.fault,
            next_steps=map(replace_surrogates, outcome.next_steps),
            retry_after=outcome.retry_after,
            error_type=outcome.error_type,
            retriable=outcome.retriable,
            details=b"" if outcome.details is None else jsonio.encode(outcome.details),
        )
        message.failure.CopyFrom(failure)


def build_outcome_message(outcome: Outcome) -> pb.Outcome:
    message, outcome = pb.Outcome(), enforce_size_limit(outcome)
    write_outcome(message, outcome, get_result_json(outcome))
    return message


def read_outcome(message: pb.Outcome, chunks: MessageBuffer | None = None) -> Outcome:
    result: McpResult | JsonResult | None = None
    if result_field := message.WhichOneof("result"):
        data = getattr(message, result_field)
        if result_field == "input_required":
            return InputRequired(requests=msgspec.json.decode(data.requests), state=data.state)
        if result_field == "task":
            return TaskCreated(task=read_task(data))
        if chunks:
            chunks.add(data)
            data = chunks.to_bytes()
        result = McpResult(data) if result_field == "mcp_result" else JsonResult(data)
    report = None
    if message.HasField("report"):
        report = Report(*(getattr(message.report, name) for name in Report.__struct_fields__))
        report = replace(report, ejected=tuple(report.ejected))
    if result is not None and not message.HasField("failure"):
        return Success(result, report, tuple(message.warnings))
    failure = message.failure
    return Failure(
        Reason(failure.reason),
        failure.message,
        Fault(failure.fault),
        tuple(failure.next_steps),
        failure.retry_after if failure.HasField("retry_after") else None,
        failure.error_type,
        failure.retriable if failure.HasField("retriable") else None,
        msgspec.json.decode(failure.details) if failure.details else None,
        result,
        report,
        tuple(message.warnings),
    )


def build_task_message(task: TaskInfo) -> pb.Task:
    fields: JsonObject = asdict(task) | {
        "message": replace_surrogates(task.message),
        "input_requests": jsonio.encode(task.input_requests) if task.input_requests else b"",
        "outcome": task.outcome and build_outcome_message(task.outcome),
    }
    return pb.Task(**fields)


def read_task(message: pb.Task) -> TaskInfo:
    return TaskInfo(
        message.id,
        message.tool,
        TaskState(message.state),
        message.created_at,
        message.updated_at,
        message.expires_at,
        message.message,
        msgspec.json.decode(message.input_requests or b"{}"),
        read_outcome(message.outcome) if message.HasField("outcome") else None,
    )


def build_notification_message(notification: Notice) -> pb.Notice:
    return pb.Notice(kind=notification.kind, params=jsonio.encode(notification.params))


def read_notification(message: pb.Notice) -> Notice:
    params = msgspec.json.decode(message.params)
    return Notice("progress" if message.kind == "progress" else "message", params)


def build_status_message(status: Status) -> StatusResponse:
    return StatusResponse(**_replace_nested_surrogates(msgspec.to_builtins(status)))


def read_status(message: StatusResponse) -> Status:
    fields = json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    # Not strict, since protobuf's JSON form quotes 64-bit integers.
    return msgspec.convert(fields, Status, strict=False)


def replace_surrogates(text: str) -> str:
    """Replaces lone surrogates, which error messages may contain and protobuf rejects."""
    return text.encode(errors="replace").decode()


def _replace_nested_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {replace_surrogates(k): _replace_nested_surrogates(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_replace_nested_surrogates(item) for item in value]
    return replace_surrogates(value) if isinstance(value, str) else value
