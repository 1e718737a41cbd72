"""The client capabilities that the mesh declares to an upstream, and those that a request needs."""

from msgspec.structs import replace

from invoker_service.backends.base import BackendContext
from invoker_service.backends.mcp.messages import (
    MISSING_CAPABILITY,
    RESERVED_PREFIX,
    get_error_code,
)
from invoker_service.context import CallContext
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.input_requests import CAPABILITY_BY_METHOD, InputRequests
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.upstream import UpstreamSpec

TASKS_EXTENSION = f"{RESERVED_PREFIX}tasks"
# Some servers list an MCP App only to a client that declares the extension.
_UI_EXTENSIONS = {f"{RESERVED_PREFIX}ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}
_WITHOUT_TASKS: JsonObject = {"extensions": _UI_EXTENSIONS}
_WITH_TASKS: JsonObject = {"extensions": _UI_EXTENSIONS | {TASKS_EXTENSION: {}}}
# The features that an empty capability object declares.
_BASIC_FEATURES = ("", "form")
ELICITATION_STEP = (
    "Call it from an MCP client that supports elicitation, with `tu run` on a terminal, or with"
    " `ToolUniverse(elicitation_handler=...)`."
)


def select_session_capabilities(backend_context: BackendContext) -> JsonObject:
    """Returns the input capabilities of a handshake-based session, which serves any client."""
    upstream = backend_context.upstream
    capabilities = _filter_capabilities(upstream, backend_context.input_capabilities)
    if upstream.shared:
        # A server stores roots for the whole session, where they would apply to other callers.
        capabilities.pop("roots", None)
    return capabilities


def build_handshake_capabilities(input_capabilities: JsonObject) -> JsonObject:
    return input_capabilities | _WITHOUT_TASKS


def build_discovery_capabilities(backend_context: BackendContext) -> JsonObject:
    upstream = backend_context.upstream
    return _filter_capabilities(upstream, backend_context.input_capabilities) | _WITH_TASKS


def build_call_capabilities(
    upstream: UpstreamSpec, context: CallContext, *, allows_task: bool
) -> JsonObject:
    """Returns the capabilities of one stateless request, which are those of its caller."""
    extensions = _WITH_TASKS if allows_task else _WITHOUT_TASKS
    if caller_input := context.call.input:
        return _filter_capabilities(upstream, caller_input.capabilities) | extensions
    return extensions


def _filter_capabilities(upstream: UpstreamSpec, capabilities: JsonObject) -> JsonObject:
    names = upstream.input_capability_names
    return {name: value for name, value in capabilities.items() if name in names}


def find_missing_capabilities(requests: InputRequests, capabilities: JsonObject) -> JsonObject:
    """Each request's `method` must be in `CAPABILITY_BY_METHOD`."""
    missing: JsonObject = {}
    for request in requests.values():
        name = CAPABILITY_BY_METHOD[request["method"]]
        feature, declared = _get_feature(name, request.get("params") or {}), capabilities.get(name)
        if not isinstance(declared, dict):
            missing.setdefault(name, {}).update({} if feature in _BASIC_FEATURES else {feature: {}})
        # An elicitation capability that names no mode stands for form mode.
        elif feature and feature not in declared and (feature != "form" or "url" in declared):
            missing.setdefault(name, {})[feature] = {}
    return missing


def _get_feature(name: str, params: JsonObject) -> str:
    """Returns the member of the capability `name` that a request needs, or an empty string."""
    if name == "elicitation":
        return str(params.get("mode") or "form")[:40]
    has_tools = params.get("tools") is not None or params.get("toolChoice") is not None
    return "tools" if name == "sampling" and has_tools else ""


def build_capability_failure(upstream: UpstreamSpec, missing: JsonObject) -> Failure:
    names = [f"{name} ({', '.join(value)})" if value else name for name, value in missing.items()]
    message = f"Upstream {upstream.name!r} requested {' and '.join(names)}, which this call lacks."
    details = {"code": MISSING_CAPABILITY, "data": {"requiredCapabilities": missing}}
    failure = Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, details=details)
    return add_capability_steps(upstream, failure)


def get_required_capabilities(failure: Failure) -> JsonObject:
    """Returns an empty object unless the code of `failure` is `MISSING_CAPABILITY`."""
    data = (failure.details or {}).get("data")
    required = data.get("requiredCapabilities") if isinstance(data, dict) else None
    is_valid = get_error_code(failure) == MISSING_CAPABILITY
    return required if is_valid and isinstance(required, dict) else {}


def add_capability_steps(upstream: UpstreamSpec, failure: Failure) -> Failure:
    """Adds the next steps to a failure whose code is `MISSING_CAPABILITY`."""
    required = get_required_capabilities(failure)
    names = [name for name in CAPABILITY_BY_METHOD.values() if name in required]
    steps = [_describe_next_step(upstream, name) for name in names]
    if isinstance(extensions := required.get("extensions"), dict) and TASKS_EXTENSION in extensions:
        steps.append("Call it as a task, or remove `await_tasks: false` from its policy.")
    return replace(failure, next_steps=tuple(steps))


def _describe_next_step(upstream: UpstreamSpec, name: str) -> str:
    if name not in upstream.input_capability_names:
        return f"Add `{name}` to the upstream's `input_requests`."
    if name == "elicitation":
        return ELICITATION_STEP
    return f"Call it from an MCP client that supports {name}: the SDK and `tu run` do not."
