"""Resolves the fixed values in a tool's config, and rejects arguments that would override one."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from invoker_service.backends.credentials import Credentials
from invoker_service.backends.rest.config import RestFields
from invoker_service.backends.rest.credentials import find_guarded_params
from invoker_service.backends.rest.declarations import Declarations
from invoker_service.backends.rest.key_conflicts import KeyIndex
from invoker_service.backends.rest.serialization import Entry, Serializer
from invoker_service.backends.rest.url_template import ArgumentError, UrlTemplate
from mesh_core.encoding.jsonio import JsonObject

# Rails, Laravel and Express take the request's method from this key.
_METHOD_OVERRIDE = "_method"


@dataclass(slots=True)
class FixedParams:
    """The query values that the config adds to a call, with references resolved."""

    values: JsonObject
    # No argument replaces these. They include keys of the endpoint's own query.
    guarded_keys: set[str]
    # The guarded keys whose value is a secret.
    credential_keys: set[str]


def resolve_params(fields: RestFields, credentials: Credentials) -> FixedParams:
    values = _resolve_strings(fields.params, credentials) | credentials.query
    fixed_params = FixedParams(values, set(credentials.query), set(credentials.query))
    for key, pair in find_guarded_params(fields):
        fixed_params.guarded_keys.add(key)
        if any(credentials.find_secrets(*pair)):
            fixed_params.credential_keys.add(key)
    return fixed_params


def _resolve_strings(value: Any, credentials: Credentials) -> Any:
    if isinstance(value, dict):
        return {key: _resolve_strings(item, credentials) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_strings(item, credentials) for item in value]
    return credentials.resolve(value) if isinstance(value, str) else value


class FixedValueGuard:
    """Only a declared argument, or a declared property of one, can replace a fixed value."""

    def __init__(self, fields: RestFields, template: UrlTemplate, schema: Declarations) -> None:
        self._fields = fields
        self._template = template
        self._schema = schema
        self._format_items = Serializer(fields.lowercase_booleans).format_items
        self._indexes: dict[tuple[str, ...], KeyIndex] = {}

    def filter_query(self, entries: Iterable[Entry], fixed_params: FixedParams) -> JsonObject:
        """Returns the query values to send. Raises `ArgumentError`."""
        params = {}
        for entry in entries:
            lowercase_key = entry.key.lower()
            is_guarded = lowercase_key in map(str.lower, fixed_params.guarded_keys)
            if is_guarded and lowercase_key in map(str.lower, fixed_params.credential_keys):
                continue
            if self._is_fixed_value(entry, fixed_params):
                continue
            if is_guarded:
                raise _build_override_error(entry, entry.key)
            if not self._schema.is_declared(entry.path):
                self._check_declared_keys(entry)
                self.check_key(entry, fixed_params)
            params[entry.key] = entry.value
        return params

    def check_body(self, entries: Iterable[Entry], fixed_params: FixedParams) -> None:
        """Many frameworks merge the body into the query. Raises `ArgumentError`."""
        for entry in entries:
            if self._schema.is_declared(entry.path) or self._is_fixed_value(entry, fixed_params):
                continue
            if not self._fields.body_param:
                self._check_declared_keys(entry)
            # A JSON document may have a member such as `key`, which is not a credential.
            if self._fields.body_kind != "json" or entry.key not in fixed_params.credential_keys:
                self.check_key(entry, fixed_params)

    def check_key(self, entry: Entry, fixed_params: FixedParams) -> None:
        """Raises `ArgumentError` if a server could read `entry.key` as a fixed key."""
        keys = tuple(fixed_params.values)
        if keys not in self._indexes:
            endpoint_keys = self._template.query_keys
            self._indexes[keys] = KeyIndex((*keys, *endpoint_keys, _METHOD_OVERRIDE))
        if conflict := self._indexes[keys].find_conflict(entry.key):
            raise _build_override_error(entry, conflict)

    def _is_fixed_value(self, entry: Entry, fixed_params: FixedParams) -> bool:
        # Comparing with a credential would let a caller brute-force it.
        if entry.key in fixed_params.credential_keys:
            return False
        value = fixed_params.values.get(entry.key, self._template.literal_query.get(entry.key))
        return value is not None and self._format_items(value) == self._format_items(entry.value)

    def _check_declared_keys(self, entry: Entry) -> None:
        """A value that is sent under a declared argument's key would bypass its validation."""
        key = self._enumerated_keys.find_conflict(entry.key)
        if key is None and entry.path[-1] not in self._fields.param_mapping:
            key = entry.key
        if name := self._arguments_by_key.get(key or ""):
            cause = f"The argument {_format_path(entry)} is not declared"
            raise ArgumentError(f"{cause}, and would replace {name!r}. Pass {name!r} instead.")

    @cached_property
    def _arguments_by_key(self) -> dict[str, str]:
        fields = self._fields
        unkeyed_names = {fields.body_param, *fields.header_params, *self._template.arguments}
        return {
            fields.param_mapping.get(name, name): name
            for name in self._schema.arguments
            if name not in unkeyed_names and fields.param_styles.get(name) != "explode"
        }

    @cached_property
    def _enumerated_keys(self) -> KeyIndex:
        """The keys whose values the schema fixes with `const` or `enum`."""
        return KeyIndex(
            key
            for key, name in self._arguments_by_key.items()
            if any("const" in node or "enum" in node for node in self._schema.arguments[name])
        )


def _build_override_error(entry: Entry, fixed_key: str) -> ArgumentError:
    message = f"The argument {_format_path(entry)} would override {fixed_key!r}"
    return ArgumentError(f"{message}, which the tool's config fixes. Remove it.")


def _format_path(entry: Entry) -> str:
    return repr(".".join(entry.path)[:100])
