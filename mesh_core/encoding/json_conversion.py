"""Converts a Python value to one that can be encoded as JSON, and records each lossy change.

The encoder recurses on the native stack and does not detect cycles, so a caller's or a tool's
value must be converted by this module before it is encoded.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import repeat
from typing import Any
from uuid import UUID

import msgspec

from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_DEPTH, MAX_MESSAGE_BYTES, TOO_DEEP, TOO_LARGE

_EXACT_SCALAR_TYPES = frozenset({int, bool, type(None), date, datetime, time, timedelta, UUID})
_NON_FLOAT_TYPES = _EXACT_SCALAR_TYPES | {str}
_STRING_TYPES = frozenset({str})
# Each value needs at least one character and a separator.
_MAX_VALUE_COUNT = MAX_MESSAGE_BYTES // 2
_MAX_LISTED_PATHS = 5
_MAX_UNMEMOIZED_COUNT = 32
# Conversions of one value, such as from an enum member to a NumPy scalar to a float.
_MAX_CONVERSION_COUNT = 8
_SURROGATE = re.compile("[\ud800-\udfff]")

_BASE64_CHANGE = "bytes were encoded as a base64 string"


class CycleError(TooLargeError):
    """A value contains itself. The message completes "The value is ..."."""


class LossyChanges:
    """The lossy changes made to one value: for each kind, a count and the first paths."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._paths: dict[str, list[str]] = {}

    def record(self, change: str, path: Iterable[object]) -> None:
        count = self._counts[change] = self._counts.get(change, 0) + 1
        if count <= _MAX_LISTED_PATHS:
            self._paths.setdefault(change, []).append(_format_path(path))

    def describe(self, *, only_losses: bool = False) -> list[str]:
        """Returns one clause per kind, such as "NaN was replaced with null at $.rows[3]"."""
        return [
            f"{change} at {', '.join(self._paths[change])}"
            + (f" and {count - _MAX_LISTED_PATHS:,} more" if count > _MAX_LISTED_PATHS else "")
            for change, count in self._counts.items()
            if not (only_losses and change == _BASE64_CHANGE)
        ]


def is_plain_json(value: object) -> bool:
    """Returns whether `value` encodes without loss, except for unpaired surrogates."""
    if type(value) is dict and _NON_FLOAT_TYPES.issuperset(map(type, value.values())):
        return _STRING_TYPES.issuperset(map(type, value))
    level: list[Any] = [value]
    parents: list[Any] = []
    visited_ids: set[int] = set()
    # One nesting level at a time, so that no Python function is called per value.
    for _ in range(MAX_DEPTH):
        types = set(map(type, level))
        groups: dict[type, list[Any]] = {
            group_type: [v for v in level if type(v) is group_type] if len(types) > 1 else level
            for group_type in types - _NON_FLOAT_TYPES
        }
        # A sum that overflows only costs the slower conversion.
        if not math.isfinite(sum(groups.pop(float, ()))):
            return False
        if not groups:
            return True
        # Only a container of containers can cause a cycle or exponential growth, so the rows of
        # a table, which are the last level, skip this check.
        expected_count = len(visited_ids) + len(parents)
        visited_ids.update(map(id, parents))
        if len(visited_ids) < expected_count:
            return False
        level, parents = [], []
        for group_type, containers in groups.items():
            if not _add_members(level, containers, group_type):
                return False
            # Every empty tuple is the same object.
            parents += filter(None, containers) if group_type is tuple else containers
    return False


def _add_members(members: list[Any], containers: list[Any], container_type: type) -> bool:
    """Returns False unless `containers` are plain, and their members are within the limit."""
    if dataclasses.is_dataclass(container_type):
        for name in _get_field_names(container_type) or ():
            members += map(getattr, containers, repeat(name), repeat(msgspec.UNSET))
        return True
    if container_type not in (dict, list, tuple) or sum(map(len, containers)) > _MAX_VALUE_COUNT:
        return False
    for container in containers:
        members += container.values() if container_type is dict else container
    # The rows of a table share their keys, so the union is small.
    keys = set().union(*containers) if container_type is dict else ()
    return _STRING_TYPES.issuperset(map(type, keys))


def convert_value(value: object) -> tuple[Any, LossyChanges]:
    """Raises `TypeError`, or `TooLargeError`, which may be a `CycleError`."""
    converter = _Converter()
    return converter.convert(value), converter.changes


def check_nesting(value: object) -> None:
    """Raises `TooLargeError` if the built-in containers in `value` are cyclic or too large."""
    if is_plain_json(value):
        return
    # Each container of one level, and the number of paths that lead to it.
    level: list[tuple[Any, int]] = [([value], 1)]
    for _ in range(MAX_DEPTH + 1):
        if sum(len(container) * count for container, count in level) > _MAX_VALUE_COUNT:
            raise TooLargeError(TOO_LARGE)
        children: dict[int, tuple[Any, int]] = {}
        for container, count in level:
            for member in container.values() if isinstance(container, dict) else container:
                if isinstance(member, dict | list | tuple):
                    children[id(member)] = member, children.get(id(member), (None, 0))[1] + count
        if not (level := list(children.values())):
            return
    raise TooLargeError(TOO_DEEP)


def convert_object(value: Any) -> Any:
    """Converts NumPy values, pydantic models and paths for JSON, without importing them."""
    if hasattr(value, "tolist"):
        return _convert_array(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    for builtin in (str, int, float):
        if isinstance(value, builtin):
            return builtin(value)
    raise TypeError(f"a value of type {type(value).__name__} is not JSON serializable")


def _convert_array(array: Any) -> Any:
    dtype = getattr(array, "dtype", None)
    kind = getattr(dtype, "kind", None)
    # `tolist` converts nanosecond times to integers, and does not convert a long double.
    if kind in ("M", "m") and "[ns" in str(dtype):
        array = array.astype(str)
    elif kind == "f" and getattr(dtype, "itemsize", 0) > 8:
        array = array.astype(float)
    return array.tolist()


class _Converter:
    def __init__(self) -> None:
        self.changes = LossyChanges()
        self._path: list[object] = []
        self._active_ids: set[int] = set()
        # Each container, referenced so that its id is not reused, its result and its value count.
        self._memo: dict[tuple[int, int], tuple[object, Any, int]] = {}
        self._value_count = 0

    def convert(self, value: Any) -> Any:
        value_type = type(value)
        if value_type in _EXACT_SCALAR_TYPES or (value_type is str and value.isascii()):
            return value
        if value_type is dict or value_type is list:
            return self._convert_memoized(value)
        if value_type is str:
            return self._convert_string(value)
        if value_type is float or isinstance(value, Decimal):
            return self._convert_number(value)
        if isinstance(value, (bytes, bytearray, memoryview)):
            self.changes.record(_BASE64_CHANGE, self._path)
            return value
        return self._convert_memoized(value)

    def _convert_memoized(self, value: Any) -> Any:
        """Memoizes the conversion of a shared container, but counts its values for each path."""
        key = id(value), len(self._path)
        if key in self._memo:
            _, result, count = self._memo[key]
            self._count_values(count)
            return result
        if id(value) in self._active_ids:
            raise CycleError(f"circular: {_format_path(self._path)} contains itself")
        if len(self._active_ids) > (len(self._path) + 1) * _MAX_CONVERSION_COUNT:
            raise TypeError(f"a value of type {type(value).__name__} is not JSON serializable")
        self._active_ids.add(id(value))
        count_before = self._value_count
        result = self._convert_composite(value)
        self._active_ids.remove(id(value))
        # Converting a small container again costs less than memoizing it.
        if (count := self._value_count - count_before) > _MAX_UNMEMOIZED_COUNT:
            self._memo[key] = value, result, count
        return result

    def _convert_composite(self, value: Any) -> Any:
        if isinstance(value, (dict, frozendict)):
            return self._convert_mapping(value)
        if isinstance(value, (set, frozenset)):
            # Equal sets must produce equal cache keys in every process.
            with suppress(TypeError):
                value = sorted(value)
        if isinstance(value, (list, tuple, set, frozenset)):
            return self._convert_members(range(len(value)), value)
        if isinstance(value, Enum):
            return self.convert(value.value)
        if isinstance(value, msgspec.Struct):
            return self._convert_struct(value)
        if isinstance(value, (UUID, msgspec.Raw, msgspec.UnsetType)):
            return value
        if (names := _get_field_names(value.__class__)) is not None:
            fields = ((name, getattr(value, name, msgspec.UNSET)) for name in names)
            return self._convert_mapping({k: v for k, v in fields if v is not msgspec.UNSET})

        converted = convert_object(value)
        if isinstance(converted, (dict, list)) and hasattr(value, "model_dump"):
            if b"null" in msgspec.json.encode(converted):
                converted = _restore_non_finite(converted, value.model_dump())
            return self.convert(converted)
        index = getattr(value, "index", None)
        if hasattr(index, "tolist") and type(index).__name__ != "RangeIndex":
            self.changes.record("the index of a series was dropped", self._path)
        is_numeric = getattr(getattr(value, "dtype", None), "kind", None) in ("b", "i", "u", "f")
        if is_numeric and isinstance(converted, list) and is_plain_json(converted):
            self._count_values(value.size)
            return converted
        return self.convert(converted)

    def _convert_members(self, keys: Sequence[object], members: Iterable[Any]) -> list[Any]:
        path, converted = self._path, list(members)
        if len(path) >= MAX_DEPTH:
            raise TooLargeError(TOO_DEEP)
        self._count_values(len(converted))
        for index, member in enumerate(converted):
            member_type = type(member)
            # The common cases, without a call. Only a finite float minus itself is 0.
            if member_type in _EXACT_SCALAR_TYPES or (member_type is str and member.isascii()):
                continue
            if member_type is not float or member - member != 0:
                path.append(keys[index])
                converted[index] = self.convert(member)
                path.pop()
        return converted

    def _convert_mapping(self, mapping: Any) -> dict[str, Any]:
        keys = [k if type(k) is str and k.isascii() else self._convert_key(k) for k in mapping]
        converted = dict(zip(keys, self._convert_members(keys, mapping.values()), strict=True))
        if len(converted) < len(keys):
            self.changes.record("keys that are equal as strings lost all but one value", self._path)
        return converted

    def _convert_key(self, key: Any) -> str:
        if type(key) is float:
            return repr(key)
        if isinstance(key, tuple | frozenset):
            raise TypeError(f"a key of type {type(key).__name__} is not JSON serializable")
        converted = msgspec.to_builtins(self.convert(key))
        return converted if isinstance(converted, str) else msgspec.json.encode(converted).decode()

    def _convert_struct(self, struct: msgspec.Struct) -> msgspec.Struct:
        """Returns a converted copy, so that the encoder still applies the tag and field names."""
        names, converted = struct.__struct_fields__, copy(struct)
        members = self._convert_members(names, msgspec.structs.astuple(struct))
        for name, member in zip(names, members, strict=True):
            msgspec.structs.force_setattr(converted, name, member)
        return converted

    def _convert_number(self, number: float | Decimal) -> float | Decimal | None:
        if isinstance(number, Decimal):
            if number.is_finite():
                return number
            number = math.nan if number.is_nan() else float(number)
        if math.isfinite(number):
            return number
        name = "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
        self.changes.record(f"{name} was replaced with null", self._path)
        return None

    def _convert_string(self, text: str) -> str:
        if not _SURROGATE.search(text):
            return text
        self.changes.record("invalid Unicode was replaced with U+FFFD", self._path)
        return _SURROGATE.sub("\ufffd", text)

    def _count_values(self, count: int) -> None:
        self._value_count += count
        if self._value_count > _MAX_VALUE_COUNT:
            raise TooLargeError(TOO_LARGE)


@lru_cache(maxsize=1024)
def _get_field_names(value_type: type) -> list[str] | None:
    """Returns the fields of a dataclass or attrs class that the encoder writes."""
    if dataclasses.is_dataclass(value_type):
        return [field.name for field in dataclasses.fields(value_type)]
    if attributes := getattr(value_type, "__attrs_attrs__", None):
        return [attribute.name for attribute in attributes if not attribute.name.startswith("_")]
    return None


def _restore_non_finite(json_value: Any, original: Any) -> Any:
    """Restores the NaN and infinity that pydantic's JSON mode nulls in untyped fields."""
    if json_value is None:
        return original if isinstance(original, float) and not math.isfinite(original) else None
    if (
        isinstance(json_value, dict)
        and isinstance(original, dict)
        and len(json_value) == len(original)
    ):
        pairs = zip(json_value.items(), original.values(), strict=True)
        return {key: _restore_non_finite(member, source) for (key, member), source in pairs}
    if isinstance(json_value, list) and isinstance(original, list | tuple):
        members = [_restore_non_finite(*pair) for pair in zip(json_value, original, strict=False)]
        return members + json_value[len(members) :]
    return json_value


def _format_path(path: Iterable[object]) -> str:
    """Formats `path` as JSONPath, truncated because keys may be long."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step!s:.40}" for step in path)
    return f"${''.join(steps):.200}"
