"""Resolves an OpenAPI document's `$ref`s, within it and to files under its directory.

`referencing` evaluates only the pointers: its registry would not confine files to a directory.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from mesh_config.conversion import prefix_errors
from mesh_config.parsing import read_document, read_text
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.json_schema import resolve_pointer
from mesh_core.limits import MAX_DEPTH, MAX_MESSAGE_BYTES, SIZE_LIMIT

# A scheme, a drive letter or a host. Windows would connect to the host in `\\host\share`.
_NON_LOCAL_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:|[/\\]{2}")
# Multi-file documents store long descriptions in files with these suffixes.
_TEXT_SUFFIXES = (".md", ".txt")


class Target(NamedTuple):
    """The target of a reference, independent of the file that contains the reference."""

    # Relative to the document's directory. Empty for the document itself.
    file: str
    fragment: str


class _FileReference(str):
    """A `$ref` value that retains its source file when the enclosing object is copied."""

    file: str


class ReferenceResolver:
    def __init__(self, document: JsonObject, path: Path) -> None:
        self._directory = Path(os.path.realpath(path.parent))
        self._document_path = Path(os.path.realpath(path))
        self._documents: dict[str, Any] = {"": document}
        self._files_by_address: dict[tuple[str, str], str] = {}
        self._nodes: dict[Target, Any] = {}
        self._anchors: dict[str, JsonObject] = {}
        self._pending: set[Target] = set()
        self._total_bytes = 0

    def resolve(self, node: Any) -> Any:
        """Returns the target of `$ref` merged with its sibling keys, or else `node` itself."""
        for _ in range(MAX_DEPTH):
            if not isinstance(node, dict) or "$ref" not in node:
                return node
            target = self.get_target_node(node["$ref"])
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            node = _merge_siblings(target, siblings) if isinstance(target, dict) else target
        raise build_error(node["$ref"], "is circular. Remove the cycle.")

    def get_object(self, node: Any, label: str) -> JsonObject:
        """Returns `node`, resolved, as an object. Returns `{}` for null."""
        node = self.resolve(node)
        if not isinstance(node, dict | None):
            raise ConfigError(f"Not valid OpenAPI: {label} must be an object.")
        return node or {}

    def get_list(self, node: Any, label: str) -> list[Any]:
        """Like `get_object`, but for a list. Each item is also resolved."""
        node = self.resolve(node)
        if not isinstance(node, list | None):
            raise ConfigError(f"Not valid OpenAPI: {label} must be a list.")
        return [self.resolve(item) for item in node or ()]

    def locate(self, reference: Any) -> Target:
        if not isinstance(reference, str):
            raise build_error(reference, "is not a string. Put it in quotes.")
        file = reference.file if isinstance(reference, _FileReference) else ""
        address, _, fragment = reference.partition("#")
        if address:
            if (file, address) not in self._files_by_address:
                self._files_by_address[file, address] = self._find_file(reference, file, address)
            file = self._files_by_address[file, address]
        return Target(file, fragment)

    def get_target_node(self, reference: Any) -> Any:
        """Returns the node that `reference` points to, which may be another reference."""
        target = self.locate(reference)
        if target not in self._nodes:
            if target in self._pending or len(self._pending) > MAX_DEPTH:
                raise build_error(reference, "is circular. Remove the cycle.")
            self._pending.add(target)
            node = self._evaluate_fragment(self._load_file(target.file, reference), target)
            self._pending.remove(target)
            # An empty file would otherwise be parsed as an operation without parameters.
            if node is None or node is self._documents[""]:
                raise build_error(reference, "has no target. Check its path and fragment.")
            self._nodes[target] = node
        return self._nodes[target]

    def _evaluate_fragment(self, node: Any, target: Target) -> Any:
        fragment = target.fragment
        if fragment and not fragment.startswith("/"):
            if target.file not in self._anchors:
                nodes = (n for n in _walk_objects(node) if isinstance(n.get("$anchor"), str))
                self._anchors[target.file] = {item["$anchor"]: item for item in nodes}
            return self._anchors[target.file].get(fragment)
        for segment in fragment.split("/")[1:]:
            # In split documents, a pointer may traverse a reference: `schemas: {$ref: index.yaml}`.
            if isinstance(node, dict) and segment not in node:
                node = self.resolve(node)
            node = resolve_pointer(node, f"/{segment}")
        return node

    def _find_file(self, reference: str, source_file: str, address: str) -> str:
        address = unquote(address)
        if _NON_LOCAL_PREFIX.match(address) or "\0" in address:
            hint = "Save its target under the document's directory."
            raise build_error(reference, f"is not a file path. URLs are not fetched. {hint}")
        source_directory = self._directory / Path(source_file).parent
        path = Path(os.path.realpath(source_directory / address))
        if path == self._document_path:
            return ""
        if not path.is_relative_to(self._directory):
            cause = f"is outside {self._directory}. Move its target under that directory."
            raise build_error(reference, cause)
        # Reading a FIFO would block.
        if not path.is_file():
            raise build_error(reference, "is not a regular file. Check the path.")
        return path.relative_to(self._directory).as_posix()

    def _load_file(self, file: str, reference: str) -> Any:
        if file not in self._documents:
            path = self._directory / file
            self._total_bytes += path.stat().st_size
            if self._total_bytes > MAX_MESSAGE_BYTES:
                raise build_error(reference, f"makes the referenced files exceed {SIZE_LIMIT}.")
            with prefix_errors(file):
                if path.suffix.lower() in _TEXT_SUFFIXES:
                    self._documents[file] = read_text(path)
                else:
                    self._documents[file] = read_document(path, is_openapi_fragment=True)
            for node in _walk_objects(self._documents[file]):
                if isinstance(node.get("$ref"), str):
                    node["$ref"] = file_reference = _FileReference(node["$ref"])
                    file_reference.file = file
        return self._documents[file]


def _merge_siblings(target: JsonObject, siblings: JsonObject) -> JsonObject:
    """Merges `siblings` into `target`, concatenating their `parameters` lists."""
    result = target | siblings
    if all(isinstance(node.get("parameters"), list) for node in (target, siblings)):
        result["parameters"] = target["parameters"] + siblings["parameters"]
    return result


def _walk_objects(root: Any) -> Iterator[JsonObject]:
    """Yields each object under `root` once, even if YAML aliases repeat it."""
    stack, visited_ids = [root], set()
    while stack:
        node = stack.pop()
        if isinstance(node, dict | list) and id(node) not in visited_ids:
            visited_ids.add(id(node))
            if isinstance(node, dict):
                yield node
            stack.extend(node.values() if isinstance(node, dict) else node)


def drop_extensions(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if not key.startswith("x-")]


def build_error(reference: Any, cause: str) -> ConfigError:
    source = f" in {reference.file}" if isinstance(reference, _FileReference) else ""
    return ConfigError(f"The reference {reference!r}{source} {cause}")
