"""The types of a config file's fields, which determine whether YAML's `1.10` is a string."""

from typing import Any

from msgspec import inspect

from invoker_service import RemoteInfo, RestFields
from mesh_config.models import AutoLoader, OpenApiSource, ServerEntry, ToolKeys
from mesh_core.model.upstream import UpstreamSpec

# Maps a field's name to its tree, `list` to the tree of items, and `dict` to that of any other
# member. Each scalar type that the value accepts is a key too. Empty if any value is accepted.
type TypeTree = dict[str | type, TypeTree]


def get_member_types(tree: TypeTree, key: str | type) -> TypeTree:
    return tree.get(key, tree.get(dict, {}))


def _build_tree(model: Any) -> TypeTree:
    match model if isinstance(model, inspect.Type) else inspect.type_info(model):
        case inspect.UnionType(types=members):
            return {key: tree for member in members for key, tree in _build_tree(member).items()}
        case inspect.StructType(fields=fields):
            return {field.encode_name: _build_tree(field.type) for field in fields}
        case inspect.DictType(value_type=member):
            return {dict: _build_tree(member)}
        case inspect.CollectionType(item_type=member):
            return {list: _build_tree(member)}
        case inspect.StrType():
            return {str: {}}
        case inspect.IntType() | inspect.FloatType():
            return {float: {}}
        case inspect.BoolType():
            return {bool: {}}
    return {}


_STRING = _build_tree(str)
# These may be numbers, at any depth, but are sent as strings.
_QUERY_VALUES = _build_tree(str | float | bool)
_QUERY_VALUES[dict] = _QUERY_VALUES
_TOOL = _build_tree(AutoLoader) | _build_tree(ToolKeys)
_TOOL["fields"] = _build_tree(RestFields) | {"params": _QUERY_VALUES}
_TOOL["remote_info"] = _build_tree(RemoteInfo)
_UPSTREAM = _build_tree(UpstreamSpec) | {"command": _build_tree(str | list[str])}

# These match at any depth, since a reference can move any part of a document to another file.
OPENAPI_FRAGMENT_TYPES: TypeTree = {
    "operationId": _STRING,
    "summary": _STRING,
    "variables": {dict: {"default": _STRING, "enum": {list: _STRING}}},
    "parameters": {dict: {"name": _STRING}},
    "example": {},
    "default": {},
}
OPENAPI_FRAGMENT_TYPES[dict] = OPENAPI_FRAGMENT_TYPES
_EXTENSION: TypeTree = {"operationId": _STRING, "variables": OPENAPI_FRAGMENT_TYPES["variables"]}
_EXTENSION[dict] = _EXTENSION

# A file's format is detected after parsing, so this has the root keys of every format.
CONFIG_FILE_TYPES: TypeTree = {
    **_TOOL,
    list: _TOOL,
    "tools": {list: _TOOL},
    "upstreams": {list: _UPSTREAM},
    "mcpServers": _build_tree(dict[str, ServerEntry]),
    # A mesh file's list of documents, or an OpenAPI document's version.
    "openapi": _build_tree(list[OpenApiSource] | str),
    "info": {"title": _STRING},
    "servers": OPENAPI_FRAGMENT_TYPES,
    "paths": OPENAPI_FRAGMENT_TYPES,
    "components": OPENAPI_FRAGMENT_TYPES,
    # Any other section, such as `x-paths`, may be the target of a reference.
    dict: _EXTENSION,
}
