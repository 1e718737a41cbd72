"""Runs calls: a pipeline of policies in front of one backend for each kind of upstream.

These names are the embedding API. `app` runs the invoker as a server.
"""

lazy from invoker_service.backends.base import ALL_INPUT_CAPABILITIES, BackendContext, LocalTool
lazy from invoker_service.backends.mcp import McpBackend
lazy from invoker_service.backends.python import (
    NotRunError,
    PythonBackend,
    ToolImplementation,
    caller_loop,
)
lazy from invoker_service.backends.python.failures import describe_exception, to_tool_error
lazy from invoker_service.backends.rest.config import (
    HEADER_NAME,
    RemoteInfo,
    RestFields,
    read_fields,
)
lazy from invoker_service.backends.rest.request import RequestBuilder
lazy from invoker_service.catalog.configured_names import (
    ConfiguredName,
    describe_unknown_names,
    find_unknown_names,
    is_listing_current,
    list_configured_names,
    suggest_name,
)
lazy from invoker_service.catalog.tool_factory import build_upstream_spec
lazy from invoker_service.catalog.tool_suggestions import (
    build_lookup_failure,
    find_candidate_upstreams,
)
lazy from invoker_service.schemas.arguments import ArgumentValidator
lazy from invoker_service.schemas.cost import is_unambiguous, measure_tree_sizes
lazy from invoker_service.schemas.validator import SchemaValidator
lazy from invoker_service.service import InvokerService
lazy from invoker_service.state.local import create_local_stores
lazy from invoker_service.state.serialization import deserialize_outcome
lazy from invoker_service.telemetry import Telemetry
