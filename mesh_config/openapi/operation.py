"""Maps an OpenAPI operation's inputs to its tool's schema and `fields`."""

import re
from dataclasses import dataclass, field
from typing import Any

import openapi_pydantic as api
import pydantic

from mesh_config.openapi.references import ReferenceResolver, drop_extensions
from mesh_config.openapi.schemas import SchemaConverter
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.json_schema import get_properties
from mesh_core.secrets.references import has_reference

# The OpenAPI specification requires ignoring the first three as parameters.
_RESERVED_HEADERS = {
    "accept",
    "content-type",
    "authorization",
    "host",
    "content-length",
    "connection",
    "transfer-encoding",
}
_DELIMITER_STYLES = {"form": "comma", "spaceDelimited": "space", "pipeDelimited": "pipe"}
_BODY_KINDS = {
    "json": re.compile(r"application/(.*\+)?json|(application|\*)/\*"),
    "form": re.compile(r"application/x-www-form-urlencoded"),
    "text": re.compile(r"text/[^*]+|application/(.*\+)?xml"),
}
_FLAT_BODY_KEYS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "title",
    "description",
    "example",
    "examples",
    "xml",
}


class UnsupportedOperationError(Exception):
    """A valid operation that a REST tool cannot express."""


def parse_model[T: pydantic.BaseModel](model: type[T], node: Any, *excluded_keys: str) -> T:
    """Omits `excluded_keys`, such as schemas, whose integers pydantic would convert to floats."""
    if isinstance(node, dict):
        node = {key: value for key, value in node.items() if key not in excluded_keys}
    try:
        return model.model_validate(node)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, (model.__name__, *first_error["loc"])))
        raise ConfigError(f"Not valid OpenAPI at {location}: {first_error['msg']}.") from None


@dataclass(slots=True)
class InputSchemaBuilder:
    references: ReferenceResolver
    schemas: SchemaConverter
    path: str
    fields: JsonObject
    properties: JsonObject = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    additional_properties: Any = False

    def build_schema(self) -> JsonObject:
        schema: JsonObject = {"type": "object", "properties": self.properties}
        if self.required:
            schema["required"] = list(dict.fromkeys(self.required))
        if self.additional_properties is not None:
            schema["additionalProperties"] = self.additional_properties
        return self.schemas.bundle_schema(schema)

    def add_parameters(self, nodes: list[Any], credentials: set[tuple[str, str]]) -> None:
        """A later parameter replaces an earlier one with the same name and location."""
        parameters = {}
        for node in map(self.schemas.resolve_keywords, nodes):
            parameter = parse_model(api.Parameter, node, "schema", "content", "examples")
            location = parameter.param_in.value
            name = parameter.name.lower() if location == "header" else parameter.name
            is_credential = (location, name.lower()) in credentials
            if not (is_credential or (location == "header" and name in _RESERVED_HEADERS)):
                parameters[location, name] = parameter, node
        # Path parameters come first, so that they keep their names in a collision.
        for location, name in sorted(parameters, key=lambda key: key[0] != "path"):
            parameter, node = parameters[location, name]
            if location != "cookie":
                self._add_parameter(location, parameter, node)
            elif parameter.required:
                raise UnsupportedOperationError(f"it requires the cookie {parameter.name!r}")
        for name in re.findall(r"\{([^{}]+)\}", self.path):
            if ("path", name) not in parameters:
                self._add_property(name, {"type": "string"}, required=True)

    def _add_parameter(self, location: str, parameter: api.Parameter, node: JsonObject) -> None:
        if parameter.style in ("label", "matrix"):
            raise UnsupportedOperationError(f"{parameter.name!r} has the style {parameter.style}")
        media_type, parent = next(iter(self._get_content(node).items()), ("", node))
        parent = self.references.get_object(parent, "`content`")
        schema = self.schemas.inline_reference(parent.get("schema", {}))
        name = self._get_unique_name(parameter.name, location)
        required = parameter.required or location == "path"
        self._add_property(name, schema, required, parameter.description)
        if location == "header":
            self.fields.setdefault("header_params", {})[name] = parameter.name
        elif location == "query":
            self.fields.setdefault("query_params", []).append(name)
            if name != parameter.name:
                self.fields.setdefault("param_mapping", {})[name] = parameter.name
        if "json" in media_type:
            self.fields.setdefault("param_styles", {})[name] = "json"
        elif location == "query":
            self._set_style(name, schema, parameter)

    def add_body(self, node: Any) -> None:
        node = self.schemas.resolve_keywords(self.references.get_object(node, "`requestBody`"))
        # A reference to a schema instead of a request body would produce a request without a body.
        keys = set(drop_extensions(node)) - {"description", "required"}
        if "content" not in keys and (keys or node.get("required")):
            raise UnsupportedOperationError("its `requestBody` has no `content`")
        content = self._get_content(node)
        body = parse_model(api.RequestBody, node | {"content": {name: {} for name in content}})
        choices = (
            (body_kind, name)
            for body_kind, pattern in _BODY_KINDS.items()
            for name in content
            if pattern.fullmatch(name.partition(";")[0].strip().lower())
        )
        body_kind, media_type = next(choices, ("", ""))
        if not body_kind:
            if content:
                raise UnsupportedOperationError(f"its body is {' or '.join(content)}")
            return
        self.fields["body"] = body_kind
        if media_type not in ("application/json", "application/x-www-form-urlencoded"):
            content_type = "application/json" if "*" in media_type else media_type
            self.set_media_type("Content-Type", content_type)
        media = self.references.get_object(content[media_type], "`content`")
        schema = self.schemas.inline_reference(media.get("schema", {}))
        schema = self.schemas.resolve_keywords(schema)
        self._add_body_schema({"type": "string"} if body_kind == "text" else schema, body)
        if body_kind == "form":
            encodings = self.references.get_object(media.get("encoding"), "`encoding`")
            for name, subschema in get_properties(schema).items():
                node = self.references.get_object(encodings.get(name), "`encoding`")
                encoding = parse_model(api.Encoding, node, "headers")
                if encoding.style or encoding.explode is not None:
                    self._set_style(name, self.schemas.inline_reference(subschema), encoding)

    def set_media_type(self, header: str, media_type: str) -> None:
        """Rejects secret references, with which a document could leak any secret to its server."""
        if has_reference(media_type):
            raise ConfigError(f"The {header} media type cannot refer to a secret. Use a literal.")
        self.fields.setdefault("headers", {})[header] = media_type

    def _get_content(self, node: JsonObject) -> JsonObject:
        return self.references.get_object(node.get("content"), "`content`")

    def _add_body_schema(self, schema: Any, body: api.RequestBody) -> None:
        """A plain object's properties become arguments. Any other body is one argument."""
        properties = schema.get("properties") if isinstance(schema, dict) else None
        if not (
            isinstance(properties, dict)
            and all(key in _FLAT_BODY_KEYS or key.startswith("x-") for key in schema)
            and properties.keys().isdisjoint(self.properties)
            and isinstance(schema.get("required", []), list)
            and (body.required or not schema.get("required"))
        ):
            self.fields["body_param"] = name = self._get_unique_name("body", "request")
            self._add_property(name, schema, body.required, body.description)
            return
        for name, subschema in properties.items():
            if not self.schemas.is_read_only(subschema):
                required = name in schema.get("required", ())
                self._add_property(name, self.schemas.inline_reference(subschema), required)
        self.additional_properties = schema.get("additionalProperties")

    def _add_property(
        self, name: str, schema: Any, required: bool, description: str | None = None
    ) -> None:
        if description and isinstance(schema, dict):
            schema = schema | {"description": description}
        self.properties[name] = schema
        if required:
            self.required.append(name)

    def _get_unique_name(self, name: str, location: str) -> str:
        while name in self.properties or (location != "path" and f"{{{name}}}" in self.path):
            name = f"{name}_{location}"
        return name

    def _set_style(self, name: str, schema: Any, encoding: api.Parameter | api.Encoding) -> None:
        style, explode = encoding.style or "form", encoding.explode
        types = schema.get("type") if isinstance(schema, dict) else None
        if types in ("string", "integer", "number", "boolean"):
            return
        if style == "deepObject":
            param_style = "deep"
        elif style == "form" if explode is None else explode:
            param_style = "explode"
        else:
            param_style = _DELIMITER_STYLES.get(style, "comma")
        self.fields.setdefault("param_styles", {})[name] = param_style
