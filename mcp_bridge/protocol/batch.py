"""JSON-RPC batches. Each member is dispatched as one message; the responses form an array."""

from dataclasses import dataclass, field

import msgspec
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_REQUEST, JSONRPCNotification, JSONRPCRequest, RequestId
from mcp_types.jsonrpc import jsonrpc_message_adapter
from mcp_types.version import is_version_at_least
from starlette.types import Message

from mcp_bridge.protocol.client_responses import parse_response
from mcp_bridge.protocol.jsonrpc import Buffers, encode_rpc_error
from mcp_bridge.protocol.response_writer import ResponseWriter, is_event_stream_start
from mcp_bridge.protocol.stdio import MessageWriter

MAX_BATCH_MESSAGES = 100
_FIRST_VERSION_WITHOUT_BATCHES = "2025-06-18"

_FIELDS = [(f"member_{index}", msgspec.Raw, msgspec.Raw()) for index in range(MAX_BATCH_MESSAGES)]
# Unlike a list, this type stops the decoder at the first member past the limit.
_Members = msgspec.defstruct("_Members", _FIELDS, array_like=True, forbid_unknown_fields=True)


class _Envelope(msgspec.Struct):
    id: msgspec.Raw = msgspec.Raw()


@dataclass(slots=True, eq=False)
class Batch:
    # The valid members, in order.
    messages: list[bytes] = field(default_factory=list)
    request_ids: set[RequestId] = field(default_factory=set)
    # Initially the errors for invalid members.
    responses: list[Buffers] = field(default_factory=list)

    def encode_responses(self) -> Buffers:
        """Returns no buffers if there are no responses, since JSON-RPC forbids an empty array."""
        buffers = [buffer for response in self.responses for buffer in (b",", *response)]
        return [b"[", *buffers[1:], b"]"] if buffers else []


def parse_batch(body: bytes, version: str) -> Batch | None:
    """Returns None unless `body` is a JSON array. Raises `MCPError` to reject the whole batch."""
    if not body.lstrip().startswith(b"["):
        return None
    if is_version_at_least(version, _FIRST_VERSION_WITHOUT_BATCHES):
        cause = f"Protocol version {version} does not support JSON-RPC batches."
        raise MCPError(INVALID_REQUEST, f"{cause} Send each message separately.")
    try:
        array = msgspec.json.decode(body, type=_Members)
        members = [bytes(member) for member in msgspec.structs.astuple(array) if member]
    except msgspec.ValidationError:
        members = []
    except msgspec.DecodeError:
        return None
    if not members:
        raise MCPError(INVALID_REQUEST, f"A batch must have 1 to {MAX_BATCH_MESSAGES} messages.")
    batch = Batch()
    for member in members:
        _add_member(batch, member)
    return batch


def _add_member(batch: Batch, member: bytes) -> None:
    def reject_member(request_id: RequestId | None, message: str) -> None:
        batch.responses.append([encode_rpc_error(request_id, INVALID_REQUEST, message)])

    try:
        message = jsonrpc_message_adapter.validate_json(member, by_name=False)
    except ValueError:
        reject_member(None, "A batch member is not a valid JSON-RPC message.")
        return
    match message:
        case JSONRPCRequest(method="initialize"):
            reject_member(message.id, "An initialize request cannot be part of a batch.")
        case JSONRPCRequest() if message.id in batch.request_ids:
            reject_member(message.id, "An earlier request in the batch has the same id.")
        case JSONRPCRequest():
            batch.request_ids.add(message.id)
            batch.messages.append(member)
        case JSONRPCNotification() if msgspec.json.decode(member, type=_Envelope).id:
            reject_member(None, "A request id must be a string or an integer.")
        case _ if isinstance(message, JSONRPCNotification) or parse_response(member):
            batch.messages.append(member)
        # Any other response is discarded, since the bridge has not sent its request.


class MemberResponseWriter:
    """The `ResponseWriter` for one batch member: forwards notifications, buffers the response."""

    def __init__(self, writer: ResponseWriter) -> None:
        self.send_event = writer.send_event
        self.response: Buffers = ()
        self._is_event_stream = False

    async def end(self, message: Buffers = (), status: int = 200) -> None:
        self.response = message

    async def forward(self, event: Message) -> None:
        if event["type"] == "http.response.start":
            self._is_event_stream = is_event_stream_start(event)
            return
        messages = [event.get("body", b"")]
        if self._is_event_stream:
            # fastmcp writes whole events, each with one data line.
            messages = [line[5:] for line in messages[0].splitlines() if line.startswith(b"data:")]
        for message in filter(bytes.strip, messages):
            if msgspec.json.decode(message, type=_Envelope).id:
                self.response = [message]
            else:
                await self.send_event(message)


class BatchCollector:
    """Wraps stdout, and buffers each response to a batch member until its batch is complete."""

    def __init__(self, output: MessageWriter) -> None:
        self._output = output
        self._batches: dict[RequestId, Batch] = {}
        self.flush = output.flush

    def add_batch(self, batch: Batch) -> None:
        """Raises `MCPError`."""
        if not batch.request_ids.isdisjoint(self._batches):
            raise MCPError(INVALID_REQUEST, "A request id in the batch is already in use.")
        self._batches |= dict.fromkeys(batch.request_ids, batch)
        self._write_if_complete(batch)

    def put_response(self, request_id: RequestId | None, response: Buffers) -> None:
        """`response` is empty for a cancelled request."""
        if request_id is not None and (batch := self._batches.pop(request_id, None)):
            batch.responses += [response] if response else []
            batch.request_ids.remove(request_id)
            self._write_if_complete(batch)
        elif response:
            self._output.put(response)

    def cancel_request(self, cancelled_id: RequestId) -> None:
        """fastmcp does not respond to a cancelled request, so its batch must not wait for that."""
        for request_id in list(self._batches):
            if coerce_request_id(request_id) == coerce_request_id(cancelled_id):
                self.put_response(request_id, ())

    async def write(self, line: str) -> None:
        """With `flush`, implements the text file interface that the MCP library writes to."""
        message = line.removesuffix("\n").encode()
        raw_id = self._batches and msgspec.json.decode(message, type=_Envelope).id
        self.put_response(msgspec.json.decode(raw_id) if raw_id else None, [message])

    def _write_if_complete(self, batch: Batch) -> None:
        if batch.responses and not batch.request_ids:
            self._output.put(batch.encode_responses())
