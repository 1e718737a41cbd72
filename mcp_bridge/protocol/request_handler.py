"""The lifecycle of a request that the mesh implements: cancellation, notifications and errors.

The HTTP and stdio fast paths and fastmcp only parse the request and write the response.
"""

import logging

import msgspec
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, RequestId

from mcp_bridge.protocol.dispatcher import RequestDispatcher
from mcp_bridge.protocol.jsonrpc import Buffers, encode_rpc_error, encode_rpc_result
from mcp_bridge.protocol.notification_queue import NotificationQueue
from mcp_bridge.request_context import RequestContext, Session
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.runtime.cancel_scope import CancelScope

log = logging.getLogger(__name__)


class Request(msgspec.Struct):
    """A validated request. A call's `arguments` are encoded JSON."""

    # None if the transport matches responses and cancellations to the request itself.
    id: RequestId | None
    method: str
    params: JsonObject


async def handle_request(
    dispatcher: RequestDispatcher, request: Request, context: RequestContext
) -> tuple[Buffers, int]:
    """Returns the JSON-RPC response, which is empty after a cancellation, and its HTTP status.

    Sets `context.notify`, so requests must not share `context`. Every notification is sent first.
    """
    notifications = NotificationQueue(context.write_message)
    context.notify, context.send_request = notifications.notify, notifications.send_request
    response: tuple[Buffers, int] = (), 200
    try:
        with CancelScope() as cancel:
            context.session.requests[cancel] = request.id
            if request.id is not None:
                # Only `notifications/cancelled` and the end of the session call `cancel`.
                context.is_disconnected = lambda: not cancel.cancel_called
            else:
                context.is_disconnected = lambda: context.session.is_disconnected
            try:
                response = await _build_response(dispatcher, request, context)
            finally:
                del context.session.requests[cancel]
        await notifications.flush()
    finally:
        if request.id is None and not context.session.is_disconnected:
            # Stdout outlives a request that fastmcp cancels, whose input requests are then
            # cancelled by the pending notifications.
            notifications.close()
        else:
            notifications.discard()
    return response


def cancel_request(session: Session, request_id: RequestId) -> bool:
    """Returns False if no request with `request_id` is in flight.

    In JSON-RPC, 7 and "7" are different ids. The MCP library accepts either for the other, so this
    does too, but only if there is no exact match.
    """
    requests = session.requests.items()
    callbacks = [cancel for cancel, other_id in requests if other_id == request_id] or [
        cancel
        for cancel, other_id in requests
        if other_id is not None and coerce_request_id(other_id) == coerce_request_id(request_id)
    ]
    for cancel in callbacks:
        cancel()
    return bool(callbacks)


async def _build_response(
    dispatcher: RequestDispatcher, request: Request, context: RequestContext
) -> tuple[Buffers, int]:
    try:
        result = await dispatcher.dispatch(request.method, request.params, context)
        return encode_rpc_result(request.id, result), 200
    except MCPError as error:
        should_map_status = context.is_stateless and error.code != INVALID_PARAMS
        status = ERROR_CODE_HTTP_STATUS.get(error.code, 200) if should_map_status else 200
        return [encode_rpc_error(request.id, error.code, error.message, error.data)], status
    except Exception:  # the error boundary of one request
        log.exception("Unhandled exception in a %s request", request.method)
        return [encode_rpc_error(request.id, INTERNAL_ERROR, "Internal server error")], 200
