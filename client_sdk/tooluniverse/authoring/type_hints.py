"""Converts a function's type hints to a JSON Schema, and JSON arguments to the hinted types.

JSON-native hints are handled here. Only the others use pydantic, which is slow to import.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import NoneType, SimpleNamespace
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
lazy from pydantic import PydanticUserError, TypeAdapter

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
lazy from tooluniverse.authoring.union_cost import limit_conversion_cost

_SCALAR_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_JSON_TYPES = {**_SCALAR_TYPES, list: "array", dict: "object"}


@dataclass(slots=True)
class Parameters:
    schema: JsonObject
    # Converters for the parameters whose type is not JSON-native.
    converters: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    # Default factories of pydantic `Field` defaults, which Python does not apply.
    defaults: dict[str, Callable[[], Any]] = field(default_factory=dict)


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Returns the signature's parameters, allowing forward references and `TYPE_CHECKING` names."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def read_parameters(function: Callable[..., Any]) -> Parameters:
    """Raises `TypeError` for a function that cannot be called with a JSON object."""
    properties: JsonObject = {}
    schema: JsonObject = {"type": "object", "properties": properties, "required": []}
    parameters = Parameters(schema | {"additionalProperties": False})
    pydantic_hints: dict[str, Any] = {}
    for name, parameter in get_parameters(function).items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(
                f"{function.__name__} cannot be a tool: its parameter {name!r} is "
                f"{parameter.kind.description}. Every parameter must accept a keyword argument."
            )
        hint, default = _resolve_hint(function, parameter), parameter.default
        if type(default).__name__ == "FieldInfo":
            hint = Annotated[hint, default]
            default = _register_field_default(default, name, parameters)
        if (native_schema := _build_native_schema(hint)) is None:
            pydantic_hints[name] = hint
        properties[name] = (native_schema or {}) | _get_description(hint)
        if default is parameter.empty:
            schema["required"].append(name)
        else:
            properties[name]["default"] = _convert_default_to_json(function, name, default)
        if hint in (int, int | None):
            parameters.converters[name] = _coerce_integer
    if pydantic_hints:
        _add_pydantic_parameters(pydantic_hints, parameters)
    return parameters


def _resolve_hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolves one hint, so that a `TYPE_CHECKING` import makes only that hint `Any`."""
    if parameter.annotation is parameter.empty:
        return Any
    annotated_object = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return get_type_hints(annotated_object, namespace, include_extras=True)["hint"]
    except NameError, ImportError:
        return Any


def _register_field_default(field_info: Any, name: str, parameters: Parameters) -> Any:
    if field_info.is_required():
        return inspect.Parameter.empty
    parameters.defaults[name] = lambda: field_info.get_default(call_default_factory=True)
    return parameters.defaults[name]()


def _get_description(hint: Any) -> JsonObject:
    descriptions = [item for item in getattr(hint, "__metadata__", ()) if isinstance(item, str)]
    return {"description": descriptions[0]} if descriptions else {}


def _convert_default_to_json(function: Callable[..., Any], name: str, default: object) -> Any:
    try:
        return msgspec.json.decode(jsonio.encode_value(default)[0])
    except (TypeError, ValueError, TooLargeError) as error:
        raise TypeError(
            f"{function.__name__} cannot be a tool: the default of {name!r} is not JSON "
            f"({error}). Default to None instead."
        ) from None


def _coerce_integer(number: Any) -> Any:
    """Converts 3.0 to 3. JSON Schema accepts 3.0 as an integer, but `range` does not."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _build_native_schema(hint: Any) -> JsonObject | None:
    """Returns the schema of a JSON-native `hint`, or None for any other."""
    origin, args = get_origin(hint), get_args(hint)
    if hint is Any or hint is object:
        return {}
    if not args:
        base_type = origin or hint
        is_native = isinstance(base_type, type) and base_type in _JSON_TYPES
        return {"type": _JSON_TYPES[base_type]} if is_native else None
    if origin is Annotated:
        return _build_native_schema(args[0]) if all(isinstance(a, str) for a in args[1:]) else None
    if origin is Literal:
        return _build_enum_schema(args)
    schemas = [schema for arg in args if (schema := _build_native_schema(arg)) is not None]
    if len(schemas) < len(args):
        return None
    if origin is list:
        return {"type": "array", "items": schemas[0]}
    if origin is dict and args[0] is str:
        return {"type": "object"} | ({"additionalProperties": schemas[1]} if schemas[1] else {})
    return _build_union_schema(schemas) if origin is Union else None


def _build_enum_schema(values: tuple[Any, ...]) -> JsonObject | None:
    if any(type(value) not in _JSON_TYPES for value in values):
        return None
    type_names = list(dict.fromkeys(_JSON_TYPES[type(value)] for value in values))
    return {"type": type_names[0] if len(type_names) == 1 else type_names, "enum": list(values)}


def _build_union_schema(schemas: list[JsonObject]) -> JsonObject:
    if not all(schemas):
        return {}
    if all(schema.keys() == {"type"} for schema in schemas):
        return {"type": list(dict.fromkeys(schema["type"] for schema in schemas))}
    return {"anyOf": schemas}


def _add_pydantic_parameters(hints: dict[str, Any], parameters: Parameters) -> None:
    """Adds schemas and converters from pydantic. An unsupported type accepts any JSON value."""
    inputs: list[tuple[str, Literal["validation"], TypeAdapter[Any]]] = []
    for name, hint in hints.items():
        try:
            adapter: TypeAdapter[Any] = TypeAdapter(hint)
            hint_schema = adapter.json_schema()
        except PydanticUserError:
            continue
        inputs.append((name, "validation", adapter))
        convert: Callable[[Any], Any] = adapter.validate_python
        if "$defs" in hint_schema:
            convert = limit_conversion_cost(name, hint_schema, convert)
        parameters.converters[name] = convert
    schemas, definitions = TypeAdapter.json_schemas(inputs)
    for (name, _), schema in schemas.items():
        parameters.schema["properties"][name] = schema | parameters.schema["properties"][name]
    parameters.schema |= definitions
