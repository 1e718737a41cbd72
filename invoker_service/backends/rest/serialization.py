"""Serializes JSON values for the parts of a request that are not JSON."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote_plus
lazy from decimal import Decimal

from mesh_core.encoding import jsonio

_SEPARATORS = {"comma": ",", "space": " ", "pipe": "|"}


class Entry(NamedTuple):
    """One key of a query, form or JSON body."""

    key: str
    value: Any
    # The argument's name, followed by the names of the properties that lead to `value`.
    path: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Serializer:
    lowercase_booleans: bool

    def format_value(self, value: Any) -> str:
        if isinstance(value, dict | list) or (isinstance(value, bool) and self.lowercase_booleans):
            return jsonio.encode(value).decode()
        if isinstance(value, float):
            # `str` returns 1e-05 for 0.00001, and decimal parsers reject an exponent.
            return format(Decimal(repr(value)), "f")
        return str(value)

    def format_joined(self, value: Any, style: str | None, separator: str = ",") -> str:
        """Formats `value` as one string. Null members are undefined, as in RFC 6570."""
        if style == "json":
            return jsonio.encode(value).decode()
        if isinstance(value, dict):
            value = [part for pair in value.items() if pair[1] is not None for part in pair]
        return separator.join(self.format_items(value))

    def format_items(self, value: Any) -> list[str]:
        """Returns the strings to send for `value`, one for each repetition of its key."""
        items = value if isinstance(value, list) else (value,)
        return [self.format_value(item) for item in items if item is not None]

    def expand_entry(self, entry: Entry, style: str | None) -> Iterator[Entry]:
        """Yields the query or form entries that `entry` expands to in `style`."""
        key, value, path = entry
        if value is None:
            return
        if style == "json" or (style in _SEPARATORS and isinstance(value, list | dict)):
            yield Entry(key, self.format_joined(value, style, _SEPARATORS.get(style, "")), path)
        elif style in ("explode", "deep") and isinstance(value, dict):
            for name, item in value.items():
                member = Entry(f"{key}[{name}]" if style == "deep" else name, item, (*path, name))
                yield from self.expand_entry(member, style if style == "deep" else None)
        else:
            yield entry

    def encode_query(self, values: Mapping[str, Any]) -> str:
        pairs = [
            f"{_quote_component(key)}={_quote_component(text)}"
            for key, value in values.items()
            for text in ((value,) if type(value) is str else self.format_items(value))
        ]
        return "&".join(pairs)


def _quote_component(text: str) -> str:
    # Most keys and values need no encoding, and `quote_plus` is ten times slower than this test.
    return text if text.isascii() and text.isalnum() else quote_plus(text)
