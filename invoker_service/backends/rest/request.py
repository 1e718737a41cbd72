"""Builds an HTTP request from a tool's arguments, with no I/O."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from invoker_service.backends.credentials import Credentials, check_header_text
from invoker_service.backends.rest.config import RestFields
from invoker_service.backends.rest.credentials import build_provider
from invoker_service.backends.rest.declarations import Declarations
from invoker_service.backends.rest.fixed_values import FixedParams, FixedValueGuard, resolve_params
from invoker_service.backends.rest.serialization import Entry, Serializer
from invoker_service.backends.rest.url_template import ArgumentError, UrlTemplate
from invoker_service.schemas.arguments import ArgumentValidator
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.json_schema import get_properties
from mesh_core.model.outcome import Failure

_CONTENT_TYPES = {
    "json": "application/json",
    "form": "application/x-www-form-urlencoded",
    "text": "text/plain; charset=utf-8",
}


@dataclass(slots=True)
class Request:
    # The encoded path and query.
    target: str
    headers: dict[str, str]
    body: bytes | None
    # Shown to the caller: no secrets, and no added query values unless `echo_request_url` is set.
    display_url: str
    secrets: frozenset[str]
    # The maximum row count, for an API that has no server-side limit.
    limit: int | None


class RequestBuilder:
    def __init__(self, fields: RestFields, schema: JsonObject) -> None:
        """Raises `ConfigError`."""
        self.template = UrlTemplate(fields.endpoint, fields.path_param_safe)
        self._fields = fields
        self._schema = schema
        self.credential_provider = build_provider(fields, self.template.references)
        self._get_fixed_params = lru_cache(1)(self._resolve_params)
        self._serializer = Serializer(fields.lowercase_booleans)
        self._declarations = Declarations(schema)
        self._guard = FixedValueGuard(fields, self.template, self._declarations)
        self._body_kind = fields.body_kind
        if self._body_kind == "text" and not fields.body_param:
            raise ConfigError("`body: text` requires `body_param`, the argument to send.")
        self._defaults = {
            name: subschema["default"]
            for name, subschema in get_properties(schema).items()
            if isinstance(subschema, dict) and subschema.get("default") is not None
        }
        local_names = {"limit"} if fields.client_side_limit else set()
        self._excluded_names = self.template.arguments | local_names
        self._case_conversions = [(name, str.lower) for name in fields.lowercase_params]
        self._case_conversions += [(name, str.upper) for name in fields.uppercase_params]
        styles, keys = fields.param_styles, fields.param_mapping
        self._styles_by_key = {keys.get(name, name): style for name, style in styles.items()}

    def build(self, arguments: JsonObject, credentials: Credentials) -> Request:
        """Raises `ArgumentError`."""
        template, fixed_params = self.template, self._get_fixed_params(credentials)
        arguments = self._normalize_arguments(arguments)
        url_values = {name: self._format_url_value(name, arguments) for name in template.arguments}
        for name, key in template.fill_query_keys(url_values) if url_values else ():
            self._guard.check_key(Entry(key, None, (name,)), fixed_params)
        headers = credentials.headers.copy()
        query_entries, body_entries = self._route_arguments(arguments, fixed_params, headers)
        params = fixed_params.values | self._guard.filter_query(query_entries, fixed_params)
        # As in ToolUniverse 1.5.7, an API key that is not in `fields.params` comes last.
        for key in credentials.query:
            if key not in self._fields.params:
                params[key] = params.pop(key)
        path, query = template.fill(url_values, credentials.resolve)
        target = _join_target(path, query, self._serializer.encode_query(params))
        if template.references:
            path, query = template.fill(url_values, lambda _: "REDACTED")
        echoed_query = ""
        if self._fields.echo_request_url:
            public_params = {k: v for k, v in params.items() if k not in fixed_params.guarded_keys}
            echoed_query = self._serializer.encode_query(public_params)
        display_url = template.origin + _join_target(path, query, echoed_query)
        body = None if self._body_kind == "none" else self._encode_body(body_entries, fixed_params)
        if body is not None and "content-type" not in map(str.lower, headers):
            headers["Content-Type"] = _CONTENT_TYPES[self._body_kind]
        limit = self._get_limit(arguments) if self._fields.client_side_limit else None
        return Request(target, headers, body, display_url, credentials.secrets, limit)

    def _normalize_arguments(self, raw_arguments: JsonObject) -> JsonObject:
        fields, arguments = self._fields, dict(raw_arguments)
        for name, convert_case in self._case_conversions:
            if isinstance(arguments.get(name), str):
                arguments[name] = convert_case(arguments[name])
        for alias, name in fields.path_aliases.items():
            if (value := arguments.pop(alias, None)) is not None and arguments.get(name) is None:
                arguments[name] = value
                if alias not in self._declarations.arguments:
                    self._validate_alias(alias, name, raw_arguments)
        # JSON Schema accepts 10.0 as an integer, but servers' integer parsers do not.
        for name in self._declarations.integer_arguments.intersection(arguments):
            value = arguments[name]
            is_list = isinstance(value, list)
            arguments[name] = list(map(_to_integer, value)) if is_list else _to_integer(value)
        return arguments

    def _validate_alias(self, alias: str, name: str, raw_arguments: JsonObject) -> None:
        """The pipeline has not validated an undeclared alias against its argument's schema."""
        other_arguments = {key: value for key, value in raw_arguments.items() if key != alias}
        result = self._validator(other_arguments | {name: raw_arguments[alias]})
        if isinstance(result, Failure) and (details := result.details or {}).get("path"):
            raise ArgumentError(f"The argument {alias!r}: {details['validation_error']}.")

    @cached_property
    def _validator(self) -> ArgumentValidator:
        return ArgumentValidator("", self._schema)

    def _format_url_value(self, name: str, arguments: JsonObject) -> str:
        value = arguments.get(name)
        if value is None and (value := self._defaults.get(name)) is None:
            raise ArgumentError(f"The argument {name!r} is required by the tool's URL.")
        return self._serializer.format_joined(value, self._fields.param_styles.get(name))

    def _resolve_params(self, credentials: Credentials) -> FixedParams:
        """A fixed list or object has the style of the argument that shares its key."""
        fixed_params = resolve_params(self._fields, credentials)
        if self._styles_by_key:
            styled_values: JsonObject = {}
            for key, value in fixed_params.values.items():
                is_styled = isinstance(value, list | dict) and key not in fixed_params.guarded_keys
                style = self._styles_by_key.get(key) if is_styled else None
                entries = self._serializer.expand_entry(Entry(key, value, ()), style)
                styled_values |= {entry.key: entry.value for entry in entries}
            fixed_params.values = styled_values
        return fixed_params

    def _route_arguments(
        self, raw_arguments: JsonObject, fixed_params: FixedParams, headers: dict[str, str]
    ) -> tuple[list[Entry], list[Entry]]:
        """Adds to `headers`, and returns the entries of the query and those of the body."""
        fields, arguments = self._fields, raw_arguments
        query: list[Entry] = []
        body: list[Entry] = []
        has_body_fields = self._body_kind != "none" and not fields.body_param
        if fields.send_defaults and self._defaults:
            defaults = [(k, v) for k, v in self._defaults.items() if k not in raw_arguments]
            arguments = raw_arguments | {k: v for k, v in defaults if k not in fixed_params.values}
        for name, value in arguments.items():
            entry = Entry(fields.param_mapping.get(name, name), value, (name,))
            if name in self._excluded_names:
                continue
            if name == fields.body_param:
                body.append(entry)
            elif name in fields.header_params:
                if value is not None:
                    headers[fields.header_params[name]] = self._format_header_value(name, value)
            elif has_body_fields and name not in fields.query_params:
                body.append(entry)
            elif name in raw_arguments or not (
                entry.key in fixed_params.guarded_keys or entry.key in self.template.literal_query
            ):
                if style := fields.param_styles.get(name):
                    query += self._serializer.expand_entry(entry, style)
                elif value is not None:
                    query.append(entry)
        return query, body

    def _encode_body(self, entries: list[Entry], fixed_params: FixedParams) -> bytes | None:
        fields, kind = self._fields, self._body_kind
        if fields.body_param:
            if not entries:
                return None
            value = entries[0].value
            if kind != "json" and value is None:
                return None
            if kind == "text":
                return self._serializer.format_value(value).encode()
            if not isinstance(value, dict):
                if kind == "json":
                    return jsonio.encode(value)
                raise ArgumentError(f"The argument {fields.body_param!r} must be an object.")
            entries = [Entry(key, item, (fields.body_param, key)) for key, item in value.items()]
        if kind == "form":
            styles, expand = fields.param_styles, self._serializer.expand_entry
            entries = [part for e in entries for part in expand(e, styles.get(e.path[-1]))]
        self._guard.check_body(entries, fixed_params)
        values = {key: value for key, value, _ in entries}
        if kind == "json":
            return jsonio.encode(values)
        return self._serializer.encode_query(values).encode()

    def _format_header_value(self, name: str, value: Any) -> str:
        text = self._serializer.format_joined(value, self._fields.param_styles.get(name))
        check_header_text(text, f"argument {name!r}", ArgumentError)
        return text

    def _get_limit(self, arguments: JsonObject) -> int | None:
        if (limit := arguments.get("limit", self._defaults.get("limit"))) is None:
            return None
        try:
            return max(0, int(limit))
        except TypeError, ValueError, OverflowError:
            raise ArgumentError("The argument 'limit' must be an integer.") from None


def _to_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _join_target(path: str, query: str, added_query: str) -> str:
    query = f"{query}&{added_query}" if query and added_query else query or added_query
    return f"{path}?{query}" if query else path
