"""Resolves the references of one JSON Schema document, in drafts 4 to 2020-12.

`referencing` evaluates the pointers. Its resolver is not used: it represents a dynamic scope as the
whole evaluation path, and a schema can have exponentially many of those.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

lazy import jsonschema_rs

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.json_schema import locate_subschemas, resolve_pointer

LATEST_DRAFT = 2020
META_SCHEMA_URIS = {
    4: "http://json-schema.org/draft-04/schema",
    6: "http://json-schema.org/draft-06/schema",
    7: "http://json-schema.org/draft-07/schema",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}
_DRAFTS_BY_URI = {uri.partition(":")[2]: draft for draft, uri in META_SCHEMA_URIS.items()}
_DEFAULT_BASE_URI = "https://schema.invalid/"
# `$recursiveAnchor` is a dynamic anchor without a name.
_RECURSIVE_ANCHOR = ""


@dataclass(eq=False, slots=True)
class Resource:
    """The document's root, or a subschema with its own `$id`."""

    uri: str
    contents: Any
    anchors: dict[str, Subschema] = field(default_factory=dict)
    dynamic_anchors: set[str] = field(default_factory=set)


class Subschema(NamedTuple):
    contents: Any
    resource: Resource
    draft: int


# For each dynamic anchor name, the outermost resource on the evaluation path that declares it.
type DynamicScope = frozenset[tuple[str, Resource]]


def detect_draft(schema: Any, default: int = LATEST_DRAFT) -> int:
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    if not isinstance(uri, str):
        return default
    return _DRAFTS_BY_URI.get(uri.rstrip("#").partition(":")[2], LATEST_DRAFT)


class ReferenceResolver:
    """Identifies subschemas by `id()`, so the document must not contain one object twice."""

    def __init__(self, document: JsonObject) -> None:
        self._subschemas: dict[int, Subschema] = {}
        self._resources: dict[str, Subschema] = {}
        self._referenced_anchors: set[str] = set()
        self.root = self._index_document(document)
        self._resources.setdefault(_DEFAULT_BASE_URI, self.root)

    @property
    def resource_count(self) -> int:
        return len({subschema.resource for subschema in self._resources.values()})

    def get_child(self, parent: Subschema, contents: Any) -> Subschema:
        """A reference can point into `default` or an unknown keyword, which are not indexed."""
        return self._subschemas.get(id(contents)) or parent._replace(contents=contents)

    def extend_scope(self, scope: DynamicScope, resource: Resource) -> DynamicScope:
        if not resource.dynamic_anchors:
            return scope
        names = (resource.dynamic_anchors & self._referenced_anchors).difference(dict(scope))
        return scope.union((name, resource) for name in names) if names else scope

    def resolve_reference(self, source: Subschema, keyword: str, scope: DynamicScope) -> Subschema:
        """Raises `ValueError`. Only the standard meta-schemas resolve outside the document."""
        reference = source.contents[keyword]
        if not isinstance(reference, str):
            raise ValueError(f"`{keyword}` must be a string")
        uri, _, fragment = reference.partition("#")
        fragment = unquote(fragment)
        try:
            root = self._get_resource_root(source.resource, uri)
            if fragment[:1] in ("", "/"):
                target = self._follow_pointer(root, fragment)
            else:
                target = root.resource.anchors[fragment]
        except LookupError, ValueError:
            raise ValueError(f"the reference {reference!r} has no target in the schema") from None
        if not isinstance(target.contents, dict | bool):
            raise ValueError(f"the target of the reference {reference!r} is not a schema")
        if keyword != "$ref" and fragment in target.resource.dynamic_anchors:
            return dict(scope).get(fragment, target.resource).anchors[fragment]
        return target

    def _get_resource_root(self, base: Resource, relative_uri: str) -> Subschema:
        if not relative_uri:
            return self._subschemas[id(base.contents)]
        uri = urljoin(base.uri, relative_uri)
        if uri not in self._resources:
            with suppress(jsonschema_rs.ReferencingError):
                self._index_document(jsonschema_rs.bundle({"$ref": uri}, offline=True))
        return self._resources[uri]

    def _follow_pointer(self, target: Subschema, pointer: str) -> Subschema:
        for token in pointer.split("/")[1:]:
            target = self.get_child(target, resolve_pointer(target.contents, f"/{quote(token)}"))
        if target.contents is None:
            raise LookupError(pointer)
        return target

    def _index_document(self, document: JsonObject) -> Subschema:
        stack = [Subschema(document, Resource(_DEFAULT_BASE_URI, document), LATEST_DRAFT)]
        while stack:
            schema, resource, draft = self._index_subschema(*stack.pop())
            for _, container, key in locate_subschemas(dict(schema)):
                if isinstance(container[key], dict):
                    stack.append(Subschema(container[key], resource, draft))
        return self._subschemas[id(document)]

    def _index_subschema(self, schema: JsonObject, resource: Resource, draft: int) -> Subschema:
        draft = detect_draft(schema, default=draft)
        identifier = schema.get("id" if draft == 4 else "$id")
        if not isinstance(identifier, str) or (draft <= 7 and "$ref" in schema):
            identifier = ""
        uri, _, fragment = identifier.partition("#")
        if uri:
            resource = Resource(urljoin(resource.uri, uri), schema)
        subschema = self._subschemas[id(schema)] = Subschema(schema, resource, draft)
        if uri:
            self._resources.setdefault(resource.uri, subschema)

        anchor = (fragment or None) if draft <= 7 else schema.get("$anchor")
        dynamic_anchor = schema.get("$dynamicAnchor") if draft == 2020 else None
        if draft == 2019 and schema is resource.contents and schema.get("$recursiveAnchor") is True:
            dynamic_anchor = _RECURSIVE_ANCHOR
        if isinstance(anchor, str):
            resource.anchors[anchor] = subschema
        if isinstance(dynamic_anchor, str):
            resource.anchors[dynamic_anchor] = subschema
            resource.dynamic_anchors.add(dynamic_anchor)
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if isinstance(reference := schema.get(keyword), str):
                self._referenced_anchors.add(unquote(reference.partition("#")[2]))
        return subschema
