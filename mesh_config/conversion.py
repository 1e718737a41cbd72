"""Converts parsed config to models, with errors that include the location and a correction."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import inspect

from mesh_core.errors import ConfigError, find_close_matches, format_suggestion

_ERROR_HINTS = {
    r"Expected `bool.*got `str`": " Write true or false.",
    r"Expected `str.*got `(int|float|bool)`": " Put the value in quotes.",
    r"Expected `(int|float).*got `str`": " Write a number, without quotes or a unit.",
}


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefixes the message of any `ConfigError` with `location`."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{location}: {error}") from None


def to_identifier(slug: str) -> str:
    """Returns `slug` as an environment variable or secret name, which cannot start with a digit."""
    return f"_{slug}" if slug[:1].isdigit() else slug


def sanitize_name(name: str) -> str:
    """Replaces unprintable characters, which other programs allow in names, with spaces."""
    return "".join(c if c.isprintable() else " " for c in name).strip()


def convert_to_model[T](value: object, model: type[T], *, extra_keys: Collection[str] = ()) -> T:
    """`extra_keys` are config keys that the caller already removed. Hints may suggest them."""
    try:
        return msgspec.convert(value, model)
    except msgspec.ValidationError as error:
        _check_keys(value, inspect.type_info(model), "", extra_keys)
        text = str(error).replace(" - at `$.", " at `").replace(" - at `$", " at `").rstrip(".")
        hint = next((hint for pattern, hint in _ERROR_HINTS.items() if re.match(pattern, text)), "")
        raise ConfigError(f"{text}.{hint}") from None


def _check_keys(value: Any, info: inspect.Type, path: str, extra_keys: Collection[str]) -> None:
    if not isinstance(value, dict):
        return
    if isinstance(info, inspect.UnionType):
        for member in info.types:
            _check_keys(value, member, path, ())
    elif isinstance(info, inspect.DictType):
        for key, item in value.items():
            _check_keys(item, info.value_type, f"{path}{key}.", ())
    elif isinstance(info, inspect.StructType):
        fields = {field.encode_name: field.type for field in info.fields}
        for key, item in value.items():
            if key in fields:
                _check_keys(item, fields[key], f"{path}{key}.", ())
            elif info.forbid_unknown_fields:
                valid_keys = [*extra_keys, *fields]
                hint = format_suggestion(key, valid_keys)
                hint = hint or f" Valid keys are {', '.join(valid_keys)}."
                raise ConfigError(f"Unknown key {path + key!r}.{hint}")


def reject_key_typos(section: Collection[str], valid_keys: Collection[str], path: str = "") -> None:
    """Rejects an unknown key in `section` only if it resembles an absent one of `valid_keys`."""
    choices = tuple(valid_keys)
    for key in section:
        suggestion = "" if key in choices else _find_closest_key(key, choices)
        if suggestion and suggestion not in section:
            raise ConfigError(f"Unknown key {path + key!r}. Did you mean {suggestion!r}?")


@lru_cache(maxsize=1024)
def _find_closest_key(key: str, choices: tuple[str, ...]) -> str:
    return next(iter(find_close_matches(key, choices, cutoff=0.8)), "")
