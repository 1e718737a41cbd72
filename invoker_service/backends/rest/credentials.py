"""A REST tool's configured headers and query values, which may contain credentials."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from invoker_service.backends.credentials import ApiKeySource, CredentialProvider, add_bearer_header
from invoker_service.backends.rest.config import HEADER_NAME, RestFields
from mesh_core.errors import ConfigError
from mesh_core.secrets.detection import check_cleartext, is_likely_secret
from mesh_core.secrets.references import MissingSecretError, has_reference, read_env_var

_TRANSPORT_HEADERS = frozenset({"host", "content-length", "transfer-encoding", "connection"})


def build_provider(fields: RestFields, url_references: Iterable[str]) -> CredentialProvider:
    """Raises `ConfigError`."""
    headers = add_bearer_header(fields.headers, fields.auth_env)
    _check_header_names(fields, headers)
    if not fields.allow_http:
        sent_values = dict(_find_guarded_strings("", fields.params)) | headers
        if auth := fields.auth_header or fields.auth_param:
            sent_values[""] = f"env:{auth.env_var}"
        check_cleartext(fields.endpoint, sent_values)
    sources = []
    if header := fields.auth_header:
        read_key = partial(_read_api_key, header.env_var, header.required, header.register_url)
        sources.append(ApiKeySource(read_key, "header", header.header, header.prefix))
    if param := fields.auth_param:
        read_key = partial(_read_api_key, param.env_var)
        sources.append(ApiKeySource(read_key, "query", param.param, ""))
    templates = [pair for _, pair in find_guarded_params(fields)]
    templates += [("", reference) for reference in url_references]
    return CredentialProvider(headers, templates, sources)


def _read_api_key(env_var: str, required: bool = False, register_url: str | None = None) -> str:
    if not (api_key := read_env_var(env_var).strip()) and required:
        hint = f" Get an API key at {register_url}." if register_url else ""
        raise MissingSecretError(f"The environment variable {env_var} is not set.{hint}")
    return api_key


def _check_header_names(fields: RestFields, headers: Iterable[str]) -> None:
    fixed_names = [*headers, *([auth.header] if (auth := fields.auth_header) else [])]
    for name in (*fixed_names, *fields.header_params.values()):
        if not HEADER_NAME.fullmatch(name):
            raise ConfigError(f"{name!r} is not a header name. Use letters, digits and `-`.")
    reserved_names = _TRANSPORT_HEADERS.union(map(str.lower, fixed_names))
    for name in fields.header_params.values():
        if name.lower() in reserved_names:
            raise ConfigError(f"Remove {name!r} from `header_params`: an argument cannot set it.")


def find_guarded_params(fields: RestFields) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yields each guarded string in `params` and in the endpoint's query, after its query key."""
    url_params = parse_qsl(fields.endpoint.partition("?")[2])
    url_params = [(key, text) for key, text in url_params if has_reference(text) or "{" not in text]
    for key, value in (*fields.params.items(), *url_params):
        for pair in _find_guarded_strings(key, value):
            yield key, pair


def _find_guarded_strings(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields each reference or literal secret at any depth of `value`, with its nearest key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_guarded_strings(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _find_guarded_strings(name, item)
    elif isinstance(value, str) and (has_reference(value) or is_likely_secret(name, value)):
        yield name, value
