"""Builds JSON values from libyaml's events.

PyYAML's own loader follows YAML 1.1, where `no` is false and `0123` is 83. It also lets a later
key replace an earlier one, recurses in C, and cannot bound what aliases expand to.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import yaml

from mesh_config.yaml_types import TypeTree, get_member_types
from mesh_core.errors import ConfigError
from mesh_core.limits import MAX_DEPTH, MAX_MESSAGE_BYTES, SIZE_LIMIT, TOO_DEEP
from mesh_core.secrets.detection import is_secret_name

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_BOOLEANS = {"true": True, "True": True, "TRUE": True}
_BOOLEANS |= {"false": False, "False": False, "FALSE": False}
_NUMBER = re.compile(r"[-+]?(?=\.?[0-9])(?:0|[1-9][0-9]*)?(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_MAX_DIGITS = 4300
_NESTING_ERROR = f"{TOO_DEEP.capitalize()}."
_NO_KEY = object()
_MERGE = object()
# The overhead of each value, used to estimate the document's size after alias expansion.
_VALUE_BYTES = 4
_MAX_ALIASED_VALUES = 2_000_000


@dataclass(slots=True)
class _OpenCollection:
    """A sequence or mapping whose end event has not been parsed yet."""

    value: Any
    anchor: str | None = None
    size_before: int = 0
    count_before: int = 0
    key: Any = _NO_KEY
    height: int = 0
    merged: dict[str, Any] | None = None

    @property
    def expects_key(self) -> bool:
        return self.key is _NO_KEY and type(self.value) is dict


def parse_yaml(data: bytes, root_types: TypeTree) -> Any:
    builder = _DocumentBuilder()
    try:
        for event in yaml.parse(data, Loader=yaml.CSafeLoader):
            try:
                builder.handle_event(event)
            except ConfigError as error:
                raise _build_error(event.start_mark, str(error)) from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):
            raise ConfigError(_NESTING_ERROR) from None
        # `str(error)` can quote the line, which may contain a secret.
        cause = f"Not valid YAML: {error.problem}. {_get_syntax_hint(data)}"
        raise _build_error(error.problem_mark, cause) from None
    except yaml.YAMLError:
        raise ConfigError("The file is not valid Unicode. Save it as UTF-8.") from None
    documents = [document for document in builder.documents if document is not None]
    if len(documents) > 1:
        raise ConfigError("The file has several YAML documents. Merge them, or use separate files.")
    return _resolve_scalars(documents[0], root_types) if documents else None


def _get_syntax_hint(data: bytes) -> str:
    if "\N{NO-BREAK SPACE}".encode() in data:
        return "The file contains no-break spaces. Replace them with ASCII spaces."
    if b"\n\t" in data:
        return "Indent with spaces, not tabs."
    return "Check the indentation, and single-quote values with `: `, braces or a backslash."


def _build_error(mark: Any, cause: str) -> ConfigError:
    return ConfigError(f"line {mark.line + 1}: {cause}")


class _DocumentBuilder:
    def __init__(self) -> None:
        self.documents: list[Any] = []
        self._stack = [_OpenCollection(self.documents)]
        # A collection with its size, count of values and height; or a scalar's event.
        self._anchors: dict[str, tuple[Any, int, int, int] | yaml.ScalarEvent] = {}
        self._size = self._count = self._aliased_count = 0

    def handle_event(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.ScalarEvent):
            if event.anchor:
                self._anchors[event.anchor] = event
            self._handle_scalar(event)
        elif isinstance(event, yaml.CollectionStartEvent):
            self._start_collection(event)
        elif isinstance(event, yaml.CollectionEndEvent):
            self._end_collection()
        elif isinstance(event, yaml.AliasEvent):
            self._expand_alias(event.anchor or "")

    def _handle_scalar(self, event: yaml.ScalarEvent) -> None:
        text, parent = event.value, self._stack[-1]
        self._size += len(text) + _VALUE_BYTES
        self._count += 1
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise ConfigError("YAML tags are not supported. Quote a value that starts with `!`.")
        is_plain = event.implicit[0]
        if parent.expects_key:
            if text in parent.value or (text == "<<" and parent.merged is not None):
                raise ConfigError(f"The key {text!r} appears twice. Remove the duplicate.")
            parent.key = _MERGE if is_plain and text == "<<" else text
        elif is_plain and (text in _BOOLEANS or _NUMBER.fullmatch(text)):
            # Its type depends on the field, and an alias may copy it to a field of another type.
            self._add_value(event, 0)
        else:
            self._add_value(None if is_plain and text in _NULLS else text, 0)

    def _start_collection(self, event: yaml.CollectionStartEvent) -> None:
        if event.tag:
            raise ConfigError("YAML tags are not supported. Remove the tag.")
        self._check_nesting(1)
        value: Any = {} if isinstance(event, yaml.MappingStartEvent) else []
        self._stack.append(_OpenCollection(value, event.anchor, self._size, self._count))
        self._count += 1

    def _end_collection(self) -> None:
        collection = self._stack.pop()
        value = collection.merged | collection.value if collection.merged else collection.value
        if collection.anchor:
            size, count = self._size - collection.size_before, self._count - collection.count_before
            self._anchors[collection.anchor] = (value, size, count, collection.height + 1)
        self._add_value(value, collection.height + 1)

    def _expand_alias(self, anchor: str) -> None:
        target = self._anchors.get(anchor)
        if target is None:
            raise ConfigError("An alias has no complete anchor. Quote values that start with `*`.")
        if isinstance(target, yaml.ScalarEvent):
            self._handle_scalar(target)
        else:
            value, size, count, height = target
            self._check_nesting(height)
            self._size += size
            self._count += count
            self._aliased_count += count
            self._add_value(value, height)
        if self._size > MAX_MESSAGE_BYTES or self._aliased_count > _MAX_ALIASED_VALUES:
            limits = f"{SIZE_LIMIT} or {_MAX_ALIASED_VALUES:,} values"
            raise ConfigError(f"Aliases expand to more than {limits}. Use fewer aliases.")

    def _check_nesting(self, height: int) -> None:
        if self._stack[-1].expects_key:
            raise ConfigError("A key must be a string. Quote a value that starts with `{` or `[`.")
        if len(self._stack) + height - 1 > MAX_DEPTH:
            raise ConfigError(_NESTING_ERROR)

    def _add_value(self, value: Any, height: int) -> None:
        parent = self._stack[-1]
        parent.height = max(parent.height, height)
        if parent.key is _NO_KEY:
            parent.value.append(value)
        elif parent.key is _MERGE:
            sources = value if isinstance(value, list) else [value]
            if not all(isinstance(source, dict) for source in sources):
                raise ConfigError("The value of `<<` must be a mapping or a list of mappings.")
            parent.merged = {k: v for source in reversed(sources) for k, v in source.items()}
        else:
            parent.value[parent.key] = value
        parent.key = _NO_KEY


def _resolve_scalars(value: Any, types: TypeTree, key: str = "") -> Any:
    """Returns a copy of `value` with each scalar event parsed. `key` is its name in its mapping."""
    if isinstance(value, dict):
        return {k: _resolve_scalars(v, get_member_types(types, k), k) for k, v in value.items()}
    if isinstance(value, list):
        return [_resolve_scalars(item, get_member_types(types, list)) for item in value]
    return _parse_scalar(value, types, key) if isinstance(value, yaml.ScalarEvent) else value


def _parse_scalar(event: yaml.ScalarEvent, types: TypeTree, key: str) -> Any:
    """Returns a boolean or a number if `types` allows it, and otherwise the string."""
    number = _NUMBER.fullmatch(text := event.value)
    if str in types and (float if number else bool) not in types:
        return text
    if not number:
        return _BOOLEANS[text]
    value = float(text) if number[1] or number[2] or len(text) > _MAX_DIGITS else int(text)
    # A number that is used as a string must keep its digits.
    if repr(value) != text and (str in types or is_secret_name(key)):
        return text
    if isinstance(value, float) and math.isinf(value):
        raise _build_error(event.start_mark, "A number is too large. Put it in quotes.")
    return value
