"""A stdio MCP server that runs the tools of ToolUniverse 1.5.7 concurrently.

It runs in that package's virtual environment, so it imports no mesh module, and it relies on that
version's private methods. Its command-line arguments name the tools to omit.
"""

import asyncio
import contextlib
import importlib
import inspect
import json
import math
import os
import sys
import threading
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO
from urllib.error import HTTPError

VERSION = "1.5.7"

Json = dict[str, Any]

# Loaders are not tools. The mesh has its own meta-tools, which enforce each caller's permissions.
_OMITTED_TYPES = ["MCPAutoLoaderTool", "ListTools", "GrepTools", "GetToolInfo", "ExecuteTool"]
_METADATA_KEYS = [
    "category",
    "type",
    "label",
    "metadata",
    "aliases",
    "cacheable",
    "test_examples",
    "return_schema",
    "required_api_keys",
    "optional_api_keys",
    "required_packages",
]
# Environment variables of the LLM providers. Agentic tools need one but do not declare it.
_MODEL_VARIABLES = [
    "AZURE_OPENAI_API_KEY",
    "AZURE_OPENAI_API_VERSION",
    "AZURE_OPENAI_ENDPOINT",
    "GEMINI_API_KEY",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    "OPENROUTER_API_KEY",
    "VLLM_SERVER_URL",
]
# The next step for each error type. The first two types are retriable.
_NEXT_STEPS = {
    "ToolRateLimitError": "Wait, then try again.",
    "ToolUnavailableError": "Try again later.",
    "ToolAuthError": "Check the tool's API key.",
    "ToolDependencyError": f"Install the missing package with `{sys.executable} -m pip install`.",
    "ToolValidationError": "Correct the arguments and call again.",
    "ToolServerError": "Check the arguments.",
}
_RETRIABLE_ERRORS = ("ToolRateLimitError", "ToolUnavailableError")
_MAX_LISTED_PATHS = 5

# `status`: the HTTP status of this thread's latest request, or 503 if no response was received.
_http_state = threading.local()


class Catalog:
    def __init__(self, omitted_tools: list[str]) -> None:
        package: Any = importlib.import_module("tooluniverse")
        if getattr(package, "__version__", None) != VERSION:
            sys.exit(f"{sys.executable} does not have the original tooluniverse {VERSION}.")
        self._errors: Any = importlib.import_module("tooluniverse.exceptions")
        engine = self._engine = package.ToolUniverse(load_workspace=False)
        engine.load_tools(exclude_tools=omitted_tools, exclude_tool_types=_OMITTED_TYPES)
        # Includes tools that lack an API key. The mesh hides them until the key is set.
        self.configs: dict[str, Json] = {
            config["name"]: config
            for configs in engine.tool_category_dicts.values()
            for config in configs
            if config["name"] not in omitted_tools and config["type"] not in _OMITTED_TYPES
        }
        # A composite tool with a missing dependency would reload the catalog with one category.
        engine.load_tools = lambda *_, **__: None
        engine._execute_tool_with_stream = _run_once
        engine._classify_exception = self._classify_exception

    def call(self, name: str, arguments: Json) -> Json:
        _http_state.status = None
        value = self._engine.run_one_function({"name": name, "arguments": arguments})
        if not (self._engine._is_error_result(value) and _is_failure(value)):
            return {"content": _build_content(name, value)}
        error = value if isinstance(value, dict) else value[0]
        details = _build_error_details(error)
        text = _encode_json({"success": False, **error, "error_details": details})
        # HTTP error messages contain URLs, which may contain API keys.
        for variable in _list_env_variables(self.configs[name]):
            if len(secret := os.environ.get(variable, "")) > 3:
                text = text.replace(json.dumps(secret)[1:-1], "***")
        meta = {"toolmesh/error": json.loads(text)["error_details"]}
        return {"content": [{"type": "text", "text": text}], "isError": True, "_meta": meta}

    def _classify_exception(self, error: Exception, name: str, arguments: Json) -> Any:
        """Classifies by type and status. 1.5.7 matches text, so "not found" counts as an outage."""
        if isinstance(error, self._errors.ToolError):
            return error
        error_type = _get_error_type(_http_state.__dict__.get("status"))
        if isinstance(error, ConnectionError | TimeoutError):
            error_type = "ToolUnavailableError"
        elif isinstance(error, ImportError):
            error_type = "ToolDependencyError"
        elif isinstance(error, ValueError) and error_type == "ToolServerError":
            error_type = "ToolValidationError"
        message = f"{name} raised {type(error).__name__}: {error}"
        is_retriable = error_type in _RETRIABLE_ERRORS
        return self._errors.ToolError(message, error_type, is_retriable, [_NEXT_STEPS[error_type]])


def _is_failure(value: Any) -> bool:
    """ToolUniverse 1.5.7 treats any table with an `error` column, even empty, as a failure."""
    if isinstance(value, dict):
        return True
    return len(value) == 1 and isinstance(value[0]["error"], str | dict) and bool(value[0]["error"])


def _build_content(name: str, value: Any) -> list[Json]:
    """Returns the value's text block, plus a warning for each kind of lossy JSON conversion."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_convert_collection)
        return [{"type": "text", "text": text}]
    except (TypeError, ValueError):
        blocks: list[Json] = [{"type": "text", "text": _encode_json(value)}]
    paths: dict[str, list[str]] = {}
    _find_changes(value, "$", paths)
    for change, change_paths in paths.items():
        omitted_count = len(change_paths) - _MAX_LISTED_PATHS
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        listed_paths = ", ".join(change_paths[:_MAX_LISTED_PATHS])
        text = f"In the result of {name}, {change} at {listed_paths}{suffix}."
        blocks.append({"type": "text", "text": text, "_meta": {"toolmesh/warning": True}})
    return blocks


def _find_changes(value: Any, path: str, paths: dict[str, list[str]]) -> None:
    """Adds the path of each value that `_encode_json` changes. `value` must be acyclic."""
    if isinstance(value, dict):
        for key, member in value.items():
            _find_changes(member, f"{path}.{key!s:.40}", paths)
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            _find_changes(member, f"{path}[{index}]", paths)
    elif isinstance(value, float) and not math.isfinite(value):
        paths.setdefault(f"{json.dumps(value)} was replaced with null", []).append(path)
    elif not (value is None or isinstance(value, str | int | float)):
        try:
            _find_changes(_convert_collection(value), path, paths)
        except TypeError:
            change = f"a value of type {type(value).__name__} was replaced with its string form"
            paths.setdefault(change, []).append(path)


def _convert_collection(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(type(value).__name__)


def _run_once(tool: Any, arguments: Json, *_: object) -> tuple[Any, Json]:
    """Runs the tool once. ToolUniverse 1.5.7 reruns it after a `ValueError` or `TypeError`."""
    value = tool.run(dict(arguments))
    return asyncio.run(value) if inspect.iscoroutine(value) else value, arguments


def _build_error_details(error: Json) -> Json:
    if isinstance(details := error.get("error_details"), dict) and "type" in details:
        return details
    status = error.get("status_code") or error.get("http_status") or _http_state.status
    error_type = _get_error_type(status)
    if error_type == "ToolServerError" and (error.get("retryable") or error.get("retriable")):
        error_type = "ToolUnavailableError"
    return {
        "type": error_type,
        "message": str(error.get("error") or error.get("message") or "The tool failed."),
        "retriable": error_type in _RETRIABLE_ERRORS,
        "next_steps": [_NEXT_STEPS[error_type]],
        "details": {"reason": "tool_error"},
    }


def _get_error_type(status: object) -> str:
    if status == 429:
        return "ToolRateLimitError"
    if status in (401, 403):
        return "ToolAuthError"
    return "ToolUnavailableError" if status in (500, 502, 503, 504) else "ToolServerError"


def _instrument_http() -> None:
    """Records each HTTP status, since most tools report an outage only as text."""

    def wrap_send(send: Callable[..., Any], attribute: str) -> Callable[..., Any]:
        def send_and_record(*args: Any, **options: Any) -> Any:
            _http_state.status = None
            try:
                response = send(*args, **options)
            except OSError as error:
                _http_state.status = error.code if isinstance(error, HTTPError) else 503
                raise
            _http_state.status = getattr(response, attribute, None)
            return response

        return send_and_record

    adapter: Any = importlib.import_module("requests.adapters").HTTPAdapter
    adapter.send = wrap_send(adapter.send, "status_code")
    opener: Any = urllib.request.OpenerDirector
    opener.open = wrap_send(opener.open, "status")


def _list_env_variables(config: Json) -> list[str]:
    names = [*config.get("required_api_keys", ()), *config.get("optional_api_keys", ())]
    return names + _MODEL_VARIABLES if config["type"] == "AgenticTool" else names


def _build_definition(config: Json) -> Json:
    metadata = {key: config[key] for key in _METADATA_KEYS if key in config}
    required_keys = config.get("required_api_keys", ())
    if optional_keys := [name for name in _list_env_variables(config) if name not in required_keys]:
        metadata["optional_api_keys"] = optional_keys
    return {
        "name": config["name"],
        "description": config["description"],
        "inputSchema": config["parameter"],
        "annotations": config["mcp_annotations"],
        "_meta": {"toolmesh/config": metadata, "toolmesh/breaker": config["category"]},
    }


def _encode_json(value: Any) -> str:
    def convert_value(value: Any) -> Any:
        try:
            return _convert_collection(value)
        except TypeError:
            return str(value)

    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=convert_value)
    except ValueError:
        # JSON has no NaN or infinity.
        text = json.dumps(value, default=convert_value)
        return json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)


class Server:
    def __init__(self, catalog: Catalog, output: BinaryIO) -> None:
        self._catalog = catalog
        self._output = output
        self._write_lock = threading.Lock()
        self._thread_pool = ThreadPoolExecutor(256)
        self._calls: dict[object, Future[None]] = {}

    def receive(self, message: Json) -> None:
        method, request_id = message.get("method"), message.get("id")
        params = message.get("params", {})
        if method == "notifications/cancelled":
            # Only a call that has not started can be cancelled.
            if call := self._calls.get(params["requestId"]):
                call.cancel()
        elif request_id is None:
            return
        elif method == "initialize":
            info = {"name": "tooluniverse-catalog", "version": VERSION}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            self._send_response(request_id, result=result | {"serverInfo": info})
        elif method == "tools/list":
            tools = [_build_definition(config) for config in self._catalog.configs.values()]
            self._send_response(request_id, result={"tools": tools})
        elif method != "tools/call":
            self._send_error(request_id, -32601, "Method not found")
        elif params["name"] not in self._catalog.configs:
            self._send_error(request_id, -32602, f"Unknown tool: {params['name']}")
        else:
            call = self._thread_pool.submit(self._handle_call, request_id, params)
            self._calls[request_id] = call
            call.add_done_callback(lambda _: self._calls.pop(request_id))

    def _handle_call(self, request_id: object, params: Json) -> None:
        try:
            result = self._catalog.call(params["name"], params["arguments"])
            self._send_response(request_id, result=result)
        except BaseException as error:  # noqa: BLE001 - every call needs a response
            self._send_error(request_id, -32603, f"The tool raised {error!r}")

    def _send_error(self, request_id: object, code: int, message: str) -> None:
        self._send_response(request_id, error={"code": code, "message": message})

    def _send_response(self, request_id: object, **response: Json) -> None:
        line = _encode_json({"jsonrpc": "2.0", "id": request_id, **response})
        with self._write_lock:
            self._output.write(line.encode(errors="replace") + b"\n")
            self._output.flush()


def main() -> None:
    # Tools and their subprocesses use stdin and stdout, so the protocol uses duplicate descriptors.
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Otherwise 1.5.7 would run code from the working directory and write to the data directory.
    workspace = Path(__file__).with_name("workspace")
    os.environ["TOOLUNIVERSE_HOME"] = str(workspace)
    os.environ["TOOLUNIVERSE_CONNECTIONS_FILE"] = str(workspace / "connections.json")
    os.environ["TOOLUNIVERSE_CACHE_PERSIST"] = "false"
    server = Server(Catalog(sys.argv[1:]), responses)
    _instrument_http()
    with contextlib.suppress(BrokenPipeError):
        for line in requests:
            server.receive(json.loads(line))
    # A tool that hangs must not keep the process alive.
    os._exit(0)


if __name__ == "__main__":
    main()
