"""The request that an `elicitation_handler` receives, and the values that it may return."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.input_requests import CallerInput

# What a caller with a handler declares.
ELICITATION_INPUT = CallerInput({"elicitation": {"form": {}, "url": {}}})
_ACTIONS = ("accept", "decline", "cancel")


@dataclass(frozen=True, slots=True)
class ElicitationRequest:
    """A running tool's question to its user. It has either `requested_schema` or `url`."""

    tool: str
    message: str
    # The JSON Schema of the content to return. Without properties, it asks for a confirmation.
    requested_schema: JsonObject | None = None
    # A page that the user must visit.
    url: str | None = None


# Returns the content as a dict, "accept", "decline" or "cancel". It may be async.
ElicitationHandler = Callable[[ElicitationRequest], Any]


def check_handler(handler: ElicitationHandler) -> None:
    """Raises `TypeError` unless `handler` can be called with one argument."""
    try:
        inspect.signature(handler).bind(None)
    except TypeError:
        raise TypeError(
            "elicitation_handler must be a function of one argument, a request with `tool`, "
            "`message`, and `requested_schema` or `url`."
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.


def parse_request(tool: str, params: Any) -> ElicitationRequest:
    """`params` comes from an upstream, so its fields may have any type."""
    params = params if isinstance(params, dict) else {}
    message = str(params.get("message") or "")
    if params.get("mode") == "url":
        return ElicitationRequest(tool, message, url=str(params.get("url") or ""))
    if not isinstance(schema := params.get("requestedSchema"), dict):
        schema = {"type": "object", "properties": {}}
    return ElicitationRequest(tool, message, schema)


def build_response(request: ElicitationRequest, value: Any) -> JsonObject:
    """Converts a handler's return value to MCP's `ElicitResult`. Raises `TypeError` if invalid."""
    action, content = _split_action(request, value)
    if not (isinstance(action, str) and action in _ACTIONS and isinstance(content, Mapping | None)):
        raise TypeError(
            'elicitation_handler must return a dict, "accept", "decline" or "cancel", not this '
            f"{type(value).__name__}."
        )
    if action != "accept" or request.url is not None:
        return {"action": action}
    # Elicitation has no null type, so a field without a value is omitted.
    fields = {name: field for name, field in (content or {}).items() if field is not None}
    return {"action": action, "content": jsonio.decode(jsonio.encode_exact(fields))}


def _split_action(request: ElicitationRequest, value: Any) -> tuple[object, object]:
    """Also reads an `ElicitResult`, since sending a refusal as content would accept the request."""
    if isinstance(value, Mapping):
        properties = (request.requested_schema or {}).get("properties")
        is_field = isinstance(properties, dict) and "action" in properties
        if "action" in value and not is_field:
            return value["action"], value.get("content")
        return "accept", value
    if value is None:
        return "decline", None
    return getattr(value, "action", value), getattr(value, "content", None)
