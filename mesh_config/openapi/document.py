"""Converts each operation of an OpenAPI 3.0 or 3.1 document to a `BaseRESTTool` config."""

import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin

import openapi_pydantic as api

from mesh_config.bundle import ConfigBundle
from mesh_config.conversion import prefix_errors, reject_key_typos
from mesh_config.openapi.operation import InputSchemaBuilder, UnsupportedOperationError, parse_model
from mesh_config.openapi.references import ReferenceResolver, build_error, drop_extensions
from mesh_config.openapi.schemas import SchemaConverter
from mesh_config.paths import resolve_origin
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.model.tool_names import slugify_name
from mesh_core.model.upstream import check_url

_METHODS = ("get", "head", "post", "put", "patch", "delete", "options")
_UNPARSED_KEYS = {
    "parameters",
    "requestBody",
    "responses",
    "callbacks",
    "tags",
    "externalDocs",
    "servers",
    "security",
}
_HTTP_SCHEMES = {"bearer": "Bearer ", "basic": "Basic "}


class _Credential(NamedTuple):
    location: str
    name: str
    value_prefix: str = ""


def parse_openapi(
    document: Any, file: Path, *, server: str = "", prefix: str | None = None
) -> ConfigBundle:
    """Resolves references to other files relative to `file`, the path of `document`.

    `server` overrides the document's server URL, and `prefix` the prefix derived from its title.
    """
    version = document.get("openapi") if isinstance(document, dict) else None
    if not re.match(r"3\.[01](\.|$)", str(version)):
        raise ConfigError("The `openapi` version must be 3.0 or 3.1. Convert the document.")
    references = ReferenceResolver(document, file)
    document = references.get_object(document, "the document")
    reader = _DocumentReader(document, references, server, prefix)
    for path, node in references.get_object(document.get("paths"), "`paths`").items():
        if not path.startswith("x-"):
            with prefix_errors(path):
                reader.add_path(path, node)
    if not reader.bundle.tools:
        reasons = " ".join(reader.bundle.notes[:3]) or "Define an operation under `paths`."
        raise ConfigError(f"The document has no operation that converts to a tool. {reasons}")
    return reader.bundle


class _DocumentReader:
    def __init__(
        self, document: JsonObject, references: ReferenceResolver, server: str, prefix: str | None
    ) -> None:
        self.bundle = ConfigBundle()
        self._document = document
        self._references = references
        self._schemas = SchemaConverter(references)
        self._server = server and resolve_origin(server, self.bundle.notes)
        if self._server:
            check_url(self._server.partition("${")[0])
        info = references.get_object(document.get("info"), "`info`")
        title = references.resolve(info.get("title"))
        self._category = slugify_name(prefix or str(title or "api"))
        self._prefix = f"{self._category}_" if prefix is None else prefix
        self._names: set[str] = set()

    def add_path(self, path: str, node: Any) -> None:
        item = self._references.get_object(node, "a path")
        self._check_keys(item, api.PathItem.model_fields, path)
        if "trace" in item:
            self.bundle.notes.append(f"Skipped TRACE {path}: a REST tool cannot use this method.")
        for method in _METHODS:
            if method in item:
                try:
                    with prefix_errors(method.upper()):
                        self.bundle.tools.append(self._build_tool_config(path, method, item))
                except UnsupportedOperationError as error:
                    self.bundle.notes.append(f"Skipped {method.upper()} {path}: {error}.")

    def _check_keys(self, node: JsonObject, valid_keys: Collection[str], label: str) -> None:
        reject_key_typos(node, valid_keys)
        if unknown_keys := [key for key in drop_extensions(node) if key not in valid_keys]:
            names = ", ".join(map(repr, unknown_keys[:10]))
            self.bundle.notes.append(f"Ignored unknown OpenAPI keys in {label}: {names}.")

    def _read_operation(self, node: Any, label: str) -> JsonObject:
        """Returns the operation, with references in its string fields resolved."""
        operation = self._references.get_object(node, "an operation")
        valid_keys = api.Operation.model_fields
        self._check_keys(operation, valid_keys, label)
        # A reference to the wrong level of a file would produce a request without parameters.
        if node and "$ref" in node:
            keys = drop_extensions(self._references.resolve({"$ref": node["$ref"]}))
            if valid_keys.keys().isdisjoint(keys) or not set(_METHODS).isdisjoint(keys):
                raise build_error(node["$ref"], "is not an operation. Correct `$ref`.")
        string_keys = operation.keys() & {"operationId", "summary", "description"}
        return operation | {key: self._references.resolve(operation[key]) for key in string_keys}

    def _build_tool_config(self, path: str, method: str, item: JsonObject) -> JsonObject:
        get_list = self._references.get_list
        node = self._read_operation(item[method], f"{method.upper()} {path}")
        operation = parse_model(api.Operation, node, *_UNPARSED_KEYS)
        fields: JsonObject = {
            "endpoint": self._build_endpoint(node.get("servers") or item.get("servers"), path),
            "method": method.upper(),
            "body": "none",
            # The server applies its own defaults; sending them would overwrite data in a PATCH.
            "send_defaults": False,
        }
        security = get_list(node.get("security", self._document.get("security")), "`security`")
        credentials = self._add_security(parse_model(api.Operation, {"security": security}), fields)
        inputs = InputSchemaBuilder(self._references, self._schemas, path, fields)
        parameters = (get_list(parent.get("parameters"), "`parameters`") for parent in (item, node))
        inputs.add_parameters([*chain.from_iterable(parameters)], credentials)
        if node.get("requestBody") is not None:
            inputs.add_body(node["requestBody"])
        if accept := self._select_json_media_type(node):
            inputs.set_media_type("Accept", accept)
        descriptions = [text.strip() for text in (operation.summary, operation.description) if text]
        self._schemas.add_size(sum(map(len, descriptions)) + len(jsonio.encode(fields)))
        return {
            "name": self._allocate_name(operation.operationId, f"{method} {path}"),
            "type": "BaseRESTTool",
            "category": self._category,
            "description": "\n\n".join(dict.fromkeys(descriptions)) or f"{method.upper()} {path}",
            "parameter": inputs.build_schema(),
            "fields": fields,
        }

    def _allocate_name(self, operation_id: str | None, route: str) -> str:
        name = re.sub(r"[^\w-]+", "_", operation_id or "").strip("_") or slugify_name(route)
        candidates = (name, f"{name}_{slugify_name(route)}")
        fallback = f"{name}_{len(self._names)}"
        unique_name = next((c for c in candidates if c not in self._names), fallback)
        if unique_name != name:
            note = f"Two operations are named {name!r}; the second is {unique_name!r}."
            self.bundle.notes.append(note)
        self._names.add(unique_name)
        return self._prefix + unique_name

    def _build_endpoint(self, servers: Any, path: str) -> str:
        nodes = self._references.get_list(servers or self._document.get("servers"), "`servers`")
        operation = parse_model(api.Operation, {"servers": nodes})
        urls = [_expand_server_url(server) for server in operation.servers or ()]
        # Only the user may reference secrets, or a document could leak any environment variable to
        # its server.
        if any(re.search(r"\$\{(env|secret):", text) for text in (path, *urls)):
            raise ConfigError("A document's URLs cannot refer to secrets. Set `server` instead.")
        absolute_urls = [url for url in urls if re.match("https?://", url)]
        if self._server:
            base_url = self._server
            # If `server` has no path, use the path of the document's relative server URL.
            if urls and not absolute_urls and base_url.rstrip("/").count("/") == 2:
                base_url = urljoin(base_url, urls[0].removeprefix("//"))
        elif absolute_urls:
            base_url = absolute_urls[0]
        else:
            raise ConfigError(
                "The document has no absolute server URL. Pass `--server https://host/base`,"
                " or list the file under `openapi:` with a `server`."
            )
        return f"{base_url.rstrip('/')}/{path.lstrip('/')}"

    def _add_security(self, operation: api.Operation, fields: JsonObject) -> set[tuple[str, str]]:
        """Applies the first supported requirement. Returns each credential's location and name."""
        get_object = self._references.get_object
        components = get_object(self._document.get("components"), "`components`")
        schemes = get_object(components.get("securitySchemes"), "`securitySchemes`")
        requirements = operation.security or []
        optional = {} in requirements
        for requirement in filter(None, requirements):
            if unknown_names := requirement.keys() - schemes.keys():
                raise ConfigError(f"{min(unknown_names)!r} is not defined in `securitySchemes`.")
            nodes = {name: self._references.resolve(schemes[name]) for name in requirement}
            entries = {name: _parse_security_scheme(node) for name, node in nodes.items()}
            credentials = {name: credential for name, credential in entries.items() if credential}
            if len(credentials) == len(requirement) and not (optional and len(credentials) > 1):
                for name, credential in credentials.items():
                    self._add_credential(name, credential, fields, optional=optional)
                return {(item.location, item.name.lower()) for item in credentials.values()}
        if requirements and not optional:
            raise UnsupportedOperationError("the mesh supports none of its security schemes")
        return set()

    def _add_credential(
        self, scheme: str, credential: _Credential, fields: JsonObject, *, optional: bool
    ) -> None:
        location, name, prefix = credential
        if location == "cookie":
            name, prefix = "Cookie", f"{name}="
        # The `OPENAPI_` prefix prevents a document from selecting a variable such as GITHUB_TOKEN.
        variable = f"OPENAPI_{self._category}_{slugify_name(scheme)}".upper()
        if not optional:
            values = fields.setdefault("params" if location == "query" else "headers", {})
            other_cookies = f"{values[name]}; " if name == "Cookie" and name in values else ""
            values[name] = f"{other_cookies}{prefix}${{env:{variable}}}"
        elif location == "query":
            fields["auth_param"] = {"env_var": variable, "param": name}
        else:
            auth = {"env_var": variable, "header": name, "prefix": prefix, "required": False}
            fields["auth_header"] = auth
        hint = " to the base64 of user:password" if prefix == "Basic " else ""
        self.bundle.notes.append(f"For {scheme!r}, set {variable}{hint} in the mesh's environment.")

    def _select_json_media_type(self, operation: JsonObject) -> str:
        """Returns the JSON media type for `Accept` if the response has several media types."""
        get_object = self._references.get_object
        for status, node in get_object(operation.get("responses"), "`responses`").items():
            if status.startswith("2"):
                response = get_object(node, "a response")
                media_types = get_object(response.get("content"), "`content`")
                if len(media_types) > 1:
                    return next((name for name in media_types if "json" in name), "")
        return ""


def _parse_security_scheme(node: Any) -> _Credential | None:
    """Returns None for a scheme that the mesh does not support."""
    scheme = parse_model(api.SecurityScheme, node, "flows", "description")
    if scheme.type in ("oauth2", "openIdConnect"):
        return _Credential("header", "Authorization", "Bearer ")
    if scheme.type == "http" and (prefix := _HTTP_SCHEMES.get((scheme.scheme or "").lower())):
        return _Credential("header", "Authorization", prefix)
    if scheme.type == "apiKey" and re.fullmatch(r"[\w.\[\]$-]+", name := scheme.name or ""):
        location = scheme.security_scheme_in
        return _Credential(location if location in ("query", "cookie") else "header", name)
    return None


def _expand_server_url(server: api.Server) -> str:
    url = server.url.strip()
    for name, variable in (server.variables or {}).items():
        url = url.replace(f"{{{name}}}", variable.default)
    return url
