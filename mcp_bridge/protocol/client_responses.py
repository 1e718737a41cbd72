"""Passes a handshake-based client's JSON-RPC response to the invoker that holds the call."""

import contextlib
import logging
from typing import Any, Literal, NamedTuple

import msgspec
from mcp_types import INTERNAL_ERROR

from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.input_requests import parse_request_id
from mesh_core.encoding.jsonio import JsonObject, replace_lone_surrogates
from mesh_core.errors import MeshError, NotFoundError
from mesh_core.interfaces.invoker import Invoker

log = logging.getLogger(__name__)

_INVALID_RESPONSE_ERROR = {
    "code": INTERNAL_ERROR,
    "message": "The client's response has neither a `result` object nor a valid `error`.",
}


class _Message(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    id: str
    method: None = None
    result: Any = None
    error: Any = None


class ClientResponse(NamedTuple):
    request_id: str
    state: str
    key: str
    # As a value of `InputResponses`.
    value: JsonObject


def parse_response(body: bytes) -> ClientResponse | None:
    """Returns None unless `body` is the response to an input request."""
    try:
        message = msgspec.json.decode(replace_lone_surrogates(body), type=_Message)
    except ValueError:
        return None
    if not (state_and_key := parse_request_id(message.id)):
        return None
    match message:
        case _Message(result=dict(value), error=None):
            pass
        case _Message(error={"code": int(), "message": str()}):
            value = {"error": message.error}
        case _:
            # Ignoring it would leave the call waiting until `input_timeout`.
            value = {"error": _INVALID_RESPONSE_ERROR}
    return ClientResponse(message.id, *state_and_key, value)


async def deliver_response(
    invoker: Invoker, response: ClientResponse, context: RequestContext
) -> bool:
    """Returns False if the invoker is unavailable. Ignores a response that no call waits for."""
    context.session.unanswered_ids.discard(response.request_id)
    responses = {response.key: response.value}
    try:
        with contextlib.suppress(NotFoundError):
            await invoker.answer_input(response.state, responses, context.principal)
    except MeshError as error:
        log.warning("Cannot pass a client's response to the invoker. %s", error)
        return False
    return True
