"""Converts the fields of an elicitation schema to prompts, and typed lines to their values."""

import math
from contextlib import suppress
from typing import Any

import jsonschema_rs

from invoker_service import SchemaValidator
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, TooLargeError
from mesh_core.json_schema import (
    get_array,
    get_properties,
    list_alternatives,
    list_types,
    resolve_pointer,
)
from tooluniverse.cli.terminal import format_one_line

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
# The formats that MCP allows in a form.
_FORMAT_HINTS = {
    "email": "email address",
    "uri": "URI",
    "date": "date, as 2030-12-31",
    "date-time": "date and time, as 2030-12-31T23:59:00Z",
}
_TYPE_HINTS = {"string": "text", "boolean": "y/n", "integer": "integer", "number": "number"}


class FormField:
    def __init__(self, name: str, form_schema: JsonObject) -> None:
        self.name = name
        self._schema = schema = _resolve_schema(get_properties(form_schema)[name], form_schema)
        self.is_required = name in get_array(form_schema, "required")
        # None if there is no default.
        self.default = schema.get("default")
        self._type = next(iter(list_types(schema)), "string")
        items = _resolve_schema(schema.get("items"), form_schema)
        self._choices = _list_choices(items if self._type == "array" else schema)
        # An index would be ambiguous among choices that are themselves numbers.
        self._has_indexes = not any(str(text).isdigit() for pair in self._choices for text in pair)
        self._validator = None
        # The upstream validates the response too, so an invalid schema need not block the form.
        with suppress(ConfigError):
            self._validator = SchemaValidator({"$defs": form_schema.get("$defs", {})} | schema)

    def format_help(self) -> list[str]:
        """Returns the lines that precede the prompt."""
        description = self._schema.get("description")
        lines = [format_one_line(description)] if description else []
        for index, (_, title) in enumerate(self._choices, 1):
            lines.append(f"  {f'{index})' if self._has_indexes else '-'} {format_one_line(title)}")
        return lines

    def format_prompt(self) -> str:
        if self._choices:
            hint = "choices, separated by commas" if self._type == "array" else "one choice"
        else:
            hint = _FORMAT_HINTS.get(self._format) or _TYPE_HINTS.get(self._type, "JSON")
        if self.default is not None:
            hint += f"; default: {self._format_value(self.default)}"
        elif not self.is_required:
            hint += "; optional"
        return format_one_line(f"{self._schema.get('title') or self.name} ({hint}):") + " "

    def parse_line(self, line: str) -> Any:
        """Returns None for an omitted optional field. Raises `ValueError` with the cause."""
        if line:
            value = self._parse_value(line)
        elif self.default is not None:
            value = self.default
        elif not self.is_required:
            return None
        elif self._type == "array":
            value = []
        else:
            raise ValueError("A value is required.")
        if self._validator and (violation := self._validator.find_first_error(value)):
            raise ValueError(f"{violation.message}.")
        if self._format and not jsonschema_rs.is_valid(
            {"format": self._format}, value, validate_formats=True
        ):
            raise ValueError(f"Enter a valid {_FORMAT_HINTS[self._format]}.")
        return value

    @property
    def _format(self) -> str:
        return name if (name := str(self._schema.get("format"))) in _FORMAT_HINTS else ""

    def _parse_value(self, line: str) -> Any:
        if self._choices and self._type == "array":
            # A choice may itself contain a comma.
            with suppress(ValueError):
                return [self._parse_choice(line)]
            values = [self._parse_choice(part.strip()) for part in line.split(",") if part.strip()]
            return [value for index, value in enumerate(values) if value not in values[:index]]
        if self._choices:
            return self._parse_choice(line)
        match self._type:
            case "string":
                return "" if line == '""' else line
            case "boolean":
                return parse_boolean(line)
            case "integer" | "number":
                return _parse_number(line)
        try:
            return jsonio.decode(line.encode())
        except ValueError, TooLargeError:
            raise ValueError("Enter a JSON value.") from None

    def _parse_choice(self, text: str) -> Any:
        """The displayed title takes precedence over another choice's value."""
        indexes = [str(index) for index in range(1, len(self._choices) + 1)]
        titles = [title for _, title in self._choices]
        for labels, key in (
            (indexes if self._has_indexes else [], text),
            (titles, text),
            ([str(value) for value, _ in self._choices], text),
            ([title.casefold() for title in titles], text.casefold()),
        ):
            if labels.count(key) == 1:
                return self._choices[labels.index(key)][0]
        raise ValueError(f"{text!r} does not identify one of the choices.")

    def _format_value(self, value: Any) -> str:
        if isinstance(value, list) and self._choices:
            return ", ".join(map(self._format_value, value)) or "none"
        if isinstance(value, bool):
            return "y" if value else "n"
        return next((title for choice, title in self._choices if choice == value), str(value))


def parse_boolean(line: str) -> bool:
    if (value := _BOOLEANS.get(line.lower())) is None:
        raise ValueError("Enter y or n.")
    return value


def _parse_number(line: str) -> float:
    with suppress(ValueError):
        return int(line)
    with suppress(ValueError):
        if math.isfinite(number := float(line)):
            return int(number) if number.is_integer() and abs(number) < 2**53 else number
    raise ValueError(f"{line!r} is not a number.")


def _resolve_schema(value: Any, root: JsonObject) -> JsonObject:
    """Removes the nullable union and the `$ref` that schema generators put around a field."""
    schema: JsonObject = dict(value) if isinstance(value, dict) else {}
    branches = [b for b in get_array(schema, "anyOf") if list_types(b) != ["null"]]
    if len(branches) == 1 and isinstance(branches[0], dict) and "const" not in branches[0]:
        del schema["anyOf"]
        schema = branches[0] | schema
    if isinstance(reference := schema.pop("$ref", None), str):
        target = resolve_pointer(root, reference.removeprefix("#"))
        schema = target | schema if isinstance(target, dict) else schema
    if types := [name for name in list_types(schema) if name != "null"]:
        schema["type"] = types
    return schema


def _list_choices(schema: JsonObject) -> list[tuple[Any, str]]:
    """Returns each allowed value with its title. `enumNames` is the older form of titles."""
    if values := get_array(schema, "enum"):
        titles = get_array(schema, "enumNames")
        pairs = zip(values, titles if len(titles) == len(values) else values, strict=True)
        return [(value, str(title)) for value, title in pairs if value is not None]
    branches = [b for b in list_alternatives(schema) if isinstance(b, dict) and "const" in b]
    return [(b["const"], str(b.get("title") or b["const"])) for b in branches]
