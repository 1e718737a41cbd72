"""Builds the credentials of every HTTP backend, and tracks which of their values are secret."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from invoker_service.backends.base import BackendContext
from mesh_core.errors import ConfigError
from mesh_core.model.outcome import Failure
from mesh_core.secrets.detection import is_likely_secret, is_non_secret, is_secret_name
from mesh_core.secrets.references import find_references, resolve_secrets

Headers = Mapping[str, str]
_Templates = Iterable[tuple[str, str]]


class ApiKeySource(NamedTuple):
    # Returns the key, or "" to send none. Raises `ConfigError`.
    read: Callable[[], str]
    location: Literal["header", "query"] = "header"
    name: str = "Authorization"
    prefix: str = "Bearer "


@dataclass(slots=True, eq=False, repr=False)
class Credentials:
    """A snapshot that concurrent calls share, so only its provider may modify it."""

    # The value of each secret reference.
    values: dict[str, str]
    api_keys: list[str]
    headers: dict[str, str] = field(default_factory=dict)
    query: dict[str, str] = field(default_factory=dict)
    # The values to redact from an outcome.
    secrets: frozenset[str] = frozenset()

    def resolve(self, template: str) -> str:
        """Replaces each reference in one of the provider's templates with its value."""
        if template in self.values:
            return self.values[template]
        pattern = "|".join(map(re.escape, find_references(template)))
        return re.sub(pattern, lambda m: self.values[m[0]], template) if pattern else template

    def find_secrets(self, name: str, template: str) -> Iterator[str]:
        """Yields the secrets in `template`, the configured value of the header or key `name`."""
        references = find_references(template)
        if not references and is_likely_secret(name, template):
            yield template
        for reference in references:
            # A reference may also supply a non-secret, such as a region.
            has_secret_name = is_secret_name(name) or is_secret_name(reference)
            value = self.values[reference]
            if has_secret_name or "key" in reference.lower() or not is_non_secret(value):
                yield value


class CredentialProvider:
    """Asynchronous, because a source of credentials may have to request a token."""

    def __init__(
        self, headers: Headers, templates: _Templates = (), sources: Iterable[ApiKeySource] = ()
    ) -> None:
        """`headers` and the (name, value) pairs in `templates` may contain secret references."""
        self._headers = headers
        self._templates = [*headers.items(), *templates]
        self._references = [ref for _, text in self._templates for ref in find_references(text)]
        self._sources = tuple(sources)
        self._snapshot: Credentials | None = None

    async def load(self) -> Credentials:
        """Reads every source. Returns the same object until one changes. Raises `ConfigError`."""
        values = {reference: resolve_secrets(reference).strip() for reference in self._references}
        api_keys = [source.read() for source in self._sources]
        snapshot = self._snapshot
        if snapshot is None or snapshot.values != values or snapshot.api_keys != api_keys:
            snapshot = self._snapshot = self._build_credentials(values, api_keys)
        return snapshot

    async def refresh(self, rejected_credentials: Credentials) -> Credentials | None:
        """Reloads the credentials after an HTTP 401. Returns None unless they have changed.

        A server can return a 401 after the tool has run, so resend only a repeatable request.
        """
        try:
            credentials = await self.load()
        except ConfigError:
            return None
        return None if credentials is rejected_credentials else credentials

    async def refresh_on_401(self, result: object, credentials: Credentials) -> Credentials | None:
        is_401 = isinstance(result, Failure) and (result.details or {}).get("status_code") == 401
        return await self.refresh(credentials) if is_401 else None

    def _build_credentials(self, values: dict[str, str], api_keys: list[str]) -> Credentials:
        credentials = Credentials(values, api_keys)
        headers = {name: credentials.resolve(text).strip() for name, text in self._headers.items()}
        for source, api_key in zip(self._sources, api_keys, strict=True):
            if api_key and source.location == "query":
                credentials.query[source.name] = source.prefix + api_key
            elif api_key:
                headers = {k: v for k, v in headers.items() if k.lower() != source.name.lower()}
                headers[source.name] = source.prefix + api_key
        for name, value in headers.items():
            check_header_text(name + value, f"header {name!r}")
        secrets = {secret for pair in self._templates for secret in credentials.find_secrets(*pair)}
        secrets.update(api_keys)
        # Servers echo a token without its `Bearer` prefix.
        tokens = {secret.rpartition(" ")[2] for secret in secrets}
        credentials.headers, credentials.secrets = headers, frozenset(secrets | tokens) - {""}
        return credentials


def build_endpoint_provider(context: BackendContext) -> CredentialProvider:
    """A tunnel's endpoint receives the service key, and none of the upstream's own headers."""
    upstream, service_key = context.upstream, context.service_key
    headers = {} if service_key else add_bearer_header(upstream.headers, upstream.auth_env)
    return CredentialProvider(headers, [("", context.address)], [ApiKeySource(lambda: service_key)])


def add_bearer_header(headers: Headers, auth_env: str | None) -> dict[str, str]:
    """Returns `headers`, with a reference to the token in the environment variable `auth_env`."""
    return {**headers, "Authorization": f"Bearer ${{env:{auth_env}}}"} if auth_env else {**headers}


def check_header_text(text: str, subject: str, error_type: type[Exception] = ConfigError) -> None:
    if not text.isprintable():
        raise error_type(f"The {subject} must not contain a line break or control character.")
