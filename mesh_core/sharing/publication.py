"""A publication exposes one tested operation of a shared computer to other API keys."""

import hashlib
import re

import msgspec

from mesh_core.encoding.jsonio import JsonObject, encode_sorted
from mesh_core.model.tool import ToolConfig
from mesh_core.model.tool_names import slugify_name

# This prefix is reserved, so `--allow 'published_*'` matches only publications.
PUBLISHED_PREFIX = "published_"

_UUID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?![0-9a-f])")


class Publication(msgspec.Struct, frozen=True):
    # A UUID.
    id: str
    # The title of its discover page.
    title: str
    # The shared computer. Deleting it also deletes its publications.
    upstream: str
    # The operation's name on the computer, and in the mesh.
    operation: str
    source: str
    # The result of `extract_definition` at test time, and its digest.
    definition: JsonObject
    digest: str
    # Unix time.
    published_at: float

    @property
    def tool_name(self) -> str:
        return PUBLISHED_PREFIX + slugify_name(self.title)

    def matches_config(self, config: ToolConfig) -> bool:
        """Returns whether `config` has the definition that was tested."""
        return hash_definition(extract_definition(config)) == self.digest


def extract_definition(config: ToolConfig) -> JsonObject:
    """Returns the keys of `config` that callers depend on. `_meta` is server-internal."""
    keys = ("description", "parameter", "mcp_annotations")
    definition = {key: config.get(key) for key in keys if key in config}
    if mcp_fields := {k: v for k, v in (config.get("mcp") or {}).items() if k != "_meta"}:
        definition["mcp"] = mcp_fields
    return definition


def hash_definition(definition: JsonObject) -> str:
    return hashlib.sha256(encode_sorted(definition)).hexdigest()


def parse_publication_id(text: str) -> str | None:
    """Returns the UUID in `text`, a discover URL or a bare UUID, or None."""
    match = _UUID.search(text.lower())
    return match[0] if match else None


def build_discover_url(site: str, publication: Publication) -> str:
    return f"{site.rstrip('/')}/discover/{publication.id}"
