"""Exports stored configs as a mesh file that reproduces the same state when applied."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import yaml

from mesh_core.encoding import jsonio
from mesh_core.interfaces.registry import Kind, Record

# Strings that no YAML version parses as a number, date, boolean or null.
_PLAIN_SCALAR = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)\Z)[a-z_/$]", re.IGNORECASE)


def export_yaml(records: Iterable[Record]) -> str:
    """Exports upstreams and tools. Secrets appear as references, and API keys are omitted."""
    document: dict[str, list[jsonio.JsonObject]] = {"upstreams": [], "tools": []}
    for record in sorted(records, key=lambda record: record.name):
        if record.kind is Kind.UPSTREAM:
            document["upstreams"].append(_export_upstream(jsonio.decode(record.spec)))
        elif record.kind is Kind.TOOL:
            document["tools"].append(jsonio.decode(record.spec))
    # `yaml.dump` is several times slower, and leaves `1e3` unquoted (YAML 1.1).
    start_events = yaml.StreamStartEvent(), yaml.DocumentStartEvent()
    end_events = yaml.DocumentEndEvent(), yaml.StreamEndEvent()
    events = chain(start_events, _generate_events(document), end_events)
    return str(yaml.emit(events, Dumper=yaml.CSafeDumper, allow_unicode=True, width=100))


def _export_upstream(spec: jsonio.JsonObject) -> jsonio.JsonObject:
    if len(spec.get("urls", ())) == 1:
        return {"name": spec["name"], "url": spec.pop("urls")[0]} | spec
    # If omitted, `cwd` could default to the directory of the exported file.
    return spec | {"cwd": spec.get("cwd", "")} if spec.get("command") else spec


def _generate_events(value: Any) -> Iterator[yaml.Event]:
    if isinstance(value, str):
        yield yaml.ScalarEvent(None, None, (bool(_PLAIN_SCALAR.match(value)), True), value)
    elif isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, True)
        for key, item in value.items():
            yield from _generate_events(key)
            yield from _generate_events(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list):
        yield yaml.SequenceStartEvent(None, None, True)
        for item in value:
            yield from _generate_events(item)
        yield yaml.SequenceEndEvent()
    else:
        text = repr(value) if isinstance(value, float) else jsonio.encode(value).decode()
        yield yaml.ScalarEvent(None, None, (True, False), text)
