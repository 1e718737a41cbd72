"""Reads the mesh's native config format."""

from pathlib import Path

from mesh_config import paths
from mesh_config.bundle import ConfigBundle
from mesh_config.conversion import convert_to_model, prefix_errors
from mesh_config.models import MeshFile, OpenApiSource
from mesh_config.parsing import read_document
from mesh_config.tool_json import add_tools
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.model.tool import remove_nulls
from mesh_core.model.upstream import UpstreamSpec
lazy from mesh_config.openapi.document import parse_openapi


def parse_mesh_file(document: JsonObject, directory: Path) -> ConfigBundle:
    # As in Compose files, `x-` keys are ignored, so they can define YAML anchors.
    sections = {key: value for key, value in document.items() if not key.startswith("x-")}
    mesh_file = convert_to_model(sections, MeshFile)
    bundle = ConfigBundle()
    for index, entry in enumerate(mesh_file.upstreams or (), 1):
        with prefix_errors(f"upstream {entry.get('name') or index!r}"):
            bundle.upstreams.append(read_upstream(entry, directory, bundle.notes))
    add_tools(bundle, mesh_file.tools or [])
    for index, entry in enumerate(mesh_file.openapi or (), 1):
        with prefix_errors(f"openapi {entry.get('file') or index!r}"):
            _add_openapi(bundle, convert_to_model(entry, OpenApiSource), directory)
    return bundle


def read_upstream(entry: JsonObject, directory: Path, notes: list[str]) -> UpstreamSpec:
    """Resolves relative paths against `directory`."""
    entry = remove_nulls(entry)
    if "url" in entry:
        if "urls" in entry or not isinstance(entry["url"], str):
            raise ConfigError("Set either `url` to one string, or `urls` to a list.")
        entry["urls"] = [entry.pop("url")]
    if isinstance(urls := entry.get("urls"), list):
        entry["urls"] = [paths.resolve_origin(u, notes) if isinstance(u, str) else u for u in urls]
    if isinstance(entry.get("command"), str):
        entry["command"] = paths.split_command(entry["command"])
    spec = convert_to_model(entry, UpstreamSpec, extra_keys=["url"])
    cwd = paths.make_absolute(spec.cwd, directory)
    values = [*spec.command, *spec.env.values()]
    if spec.command and "cwd" not in entry and paths.depends_on_directory(values, directory):
        cwd = str(directory)
    if cwd != spec.cwd:
        entry["command"] = paths.resolve_program_path(list(spec.command), cwd)
    absolute_paths = {"cwd": cwd, "ca_file": paths.make_absolute(spec.ca_file, directory)}
    return convert_to_model(entry | absolute_paths, UpstreamSpec)


def _add_openapi(bundle: ConfigBundle, source: OpenApiSource, directory: Path) -> None:
    path = Path(paths.make_absolute(source.file, directory))
    api = parse_openapi(read_document(path), path, server=source.server, prefix=source.prefix)
    for tool in api.tools:
        if source.settings:
            tool["settings"] = source.settings
        if source.allow_http:
            tool["fields"]["allow_http"] = True
    bundle.tools += api.tools
    bundle.notes += api.notes
