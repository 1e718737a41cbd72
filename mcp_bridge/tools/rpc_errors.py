"""Converts a `Failure` to a JSON-RPC error in the client's protocol version."""

from mcp.shared.exceptions import MCPError
from mcp_types import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    PARSE_ERROR,
    URL_ELICITATION_REQUIRED,
)

from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.capabilities import has_capability
from mesh_core.model.input_requests import is_unknown_state
from mesh_core.model.outcome import Failure
from mesh_core.model.resource_links import RESOURCE_NOT_FOUND

# From an upstream, these describe the mesh's request to it, not the client's request.
_HOP_ERROR_CODES = {PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, *range(-32099, -32019)}


def get_error_code(failure: Failure) -> int | None:
    """Returns None unless `failure` is a JSON-RPC error."""
    code = (failure.details or {}).get("code")
    # A Python tool's error has an `error_type`, and arbitrary `details`. Of the JSON-RPC errors,
    # only `INVALID_PARAMS` has one.
    is_rpc_error = not failure.error_type or code == INVALID_PARAMS
    return code if isinstance(code, int) and is_rpc_error else None


def is_protocol_error(failure: Failure, context: RequestContext) -> bool:
    """Whether the client must receive a tool's `failure` as an error, and not as a result."""
    if context.is_stateless and is_unknown_state(failure):
        return True
    return _is_addressed_to_client(get_error_code(failure), context)


def build_rpc_error(failure: Failure) -> MCPError:
    if (code := get_error_code(failure)) is None:
        # The mesh's own failure, such as a rate limit. Its data has `reason` and `retry_after`.
        return MCPError(INTERNAL_ERROR, failure.text, failure.to_dict()["error_details"]["details"])
    return MCPError(code, failure.text, (failure.details or {}).get("data"))


def translate_rpc_error(failure: Failure, method: str, context: RequestContext) -> MCPError:
    error = build_rpc_error(failure)
    return MCPError(_translate_error_code(error.code, method, context), error.message, error.data)


def _is_addressed_to_client(code: int | None, context: RequestContext) -> bool:
    """Whether `code` asks for input or a capability in a way that this client understands."""
    if context.is_stateless:
        return code == MISSING_REQUIRED_CLIENT_CAPABILITY
    if code == URL_ELICITATION_REQUIRED and (caller_input := context.session.caller_input):
        return has_capability(caller_input.capabilities, "elicitation", "url")
    return False


def _translate_error_code(code: int, method: str, context: RequestContext) -> int:
    """Maps an upstream's error `code` to its equivalent in the client's protocol version."""
    if _is_addressed_to_client(code, context):
        return code
    if code in _HOP_ERROR_CODES:
        return INTERNAL_ERROR
    if context.is_stateless:
        return INVALID_PARAMS if code == RESOURCE_NOT_FOUND else code
    return RESOURCE_NOT_FOUND if (code, method) == (INVALID_PARAMS, "resources/read") else code
