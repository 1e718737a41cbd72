"""Adapts a function with type hints to a `LocalTool`."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypedDict, cast

import msgspec

from invoker_service import LocalTool, NotRunError, PythonBackend, ToolImplementation
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, format_suggestion
from mesh_core.model.call import Call
from mesh_core.model.policy import Policy
from mesh_core.model.tool import ToolConfig
from mesh_core.model.tool_errors import ToolValidationError
from tooluniverse.authoring.declarations import FUNCTION_TOOL_TYPE, Declaration
from tooluniverse.authoring.type_hints import Parameters, get_parameters, read_parameters
from tooluniverse.fingerprint import build_argument_key, compute_fingerprint

_Function = Callable[..., Any]
_ANNOTATION_NAMES = {
    "title": "title",
    "read_only": "readOnlyHint",
    "destructive": "destructiveHint",
    "idempotent": "idempotentHint",
    "open_world": "openWorldHint",
}


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of a tool decorator: metadata, MCP annotations and policy keys."""

    description: str
    category: str
    # Example arguments for `tu test`.
    test_examples: list[JsonObject]
    title: str
    read_only: bool
    destructive: bool
    idempotent: bool
    open_world: bool
    # MCP annotations, keyed by their protocol names.
    annotations: JsonObject
    timeout: float
    max_wait: float
    attempt_timeout: float
    retries: int
    retry_budget: float
    repeatable: bool
    trust_read_only: bool
    breaker: JsonObject
    rate_limit: JsonObject
    max_concurrency: int
    cache: JsonObject | bool
    hedge: float | bool
    caller_isolation: bool


def declare_function(function: _Function, name: str | None, options: ToolOptions) -> Declaration:
    _check_function(function)
    name = name or function.__name__
    parameters = read_parameters(function)
    summary = (inspect.getdoc(function) or name).partition("\n")[0]
    config: ToolConfig = {
        "name": name,
        "type": FUNCTION_TOOL_TYPE,
        "description": options.get("description", summary),
        "category": options.get("category", "custom"),
        "parameter": parameters.schema,
        **cast(ToolConfig, _build_optional_sections(name, dict(options))),
    }
    implementation = _FunctionImplementation(function, name, parameters)
    get_version = cache(lambda: compute_fingerprint([function]))

    def build_tool() -> LocalTool:
        is_blocking, backend = not implementation.is_async, PythonBackend(implementation)
        return LocalTool(config, backend, is_blocking, get_version, build_argument_key)

    code = getattr(inspect.unwrap(function), "__code__", None)
    location = code and (code.co_filename, code.co_firstlineno)
    module_spec = getattr(sys.modules.get(function.__module__), "__spec__", None)
    return Declaration(config, function.__module__, build_tool, location, module_spec)


def _check_function(function: _Function) -> None:
    if isinstance(function, type) or not (callable(function) and hasattr(function, "__name__")):
        raise TypeError(f"{function!r} is not a function. For a class, use @register_tool.")
    if next(iter(get_parameters(function)), "") in ("self", "cls"):
        raise TypeError(f"{function.__qualname__} is a method. Wrap it in a plain function.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} is a generator. Return a list instead.")


def _build_optional_sections(name: str, options: JsonObject) -> JsonObject:
    valid_options = ToolOptions.__annotations__
    for key in options.keys() - valid_options.keys():
        hint = format_suggestion(key, valid_options)
        raise TypeError(f"{key!r} is not a valid tool option.{hint}")
    settings = {key: options[key] for key in Policy.__struct_fields__ if key in options}
    try:
        Policy.from_settings(settings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The options of {name} are not valid: {error}.") from None
    hints = {hint: options[key] for key, hint in _ANNOTATION_NAMES.items() if key in options}
    annotations, examples = options.get("annotations", {}) | hints, options.get("test_examples")
    sections = {"settings": settings, "mcp_annotations": annotations, "test_examples": examples}
    return {key: section for key, section in sections.items() if section}


class _FunctionImplementation(ToolImplementation):
    def __init__(self, function: _Function, name: str, parameters: Parameters) -> None:
        self._function = function
        self._name = name
        self._parameters = parameters
        self.is_async = inspect.iscoroutinefunction(function)

    def run(self, arguments: JsonObject, call: Call, stream: object) -> Any:
        for name, convert in self._parameters.converters.items():
            if name in arguments:
                try:
                    arguments[name] = convert(arguments[name])
                except ValueError as error:
                    raise NotRunError from self._build_validation_error(name, error)
        for name, default in self._parameters.defaults.items():
            if name not in arguments:
                arguments[name] = default()
        return self._function(**arguments)

    def _build_validation_error(self, name: str, error: Any) -> ToolValidationError:
        """Converts the pydantic `error` raised by a model's validator."""
        first_error = error.errors()[0]
        path = ".".join(map(str, (name, *first_error["loc"])))
        message = f"The argument {path!r} of {self._name} is not valid: {first_error['msg']}."
        return ToolValidationError(message, details={"parameter": name})
