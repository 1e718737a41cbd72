"""Discovers tools in Python files, tool directories and installed packages."""

import hashlib
import importlib
import importlib.util
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from os import PathLike
from pathlib import Path
from types import ModuleType
lazy from importlib.metadata import entry_points

from mesh_core.errors import ConfigError
from tooluniverse.authoring import declarations
from tooluniverse.authoring.declarations import Declaration
lazy from invoker_service import LocalTool, describe_exception

_JSON_DIRECTORIES = (".", "data", "configs", "remote_tools", "data/remote_tools")
# ToolUniverse 1.5.7 stores these files in the same directory as its tool configs.
_IGNORED_FILES = ("connections.json", "profile.json")

# Maps each imported file to its (mtime, size) at import and its declarations.
_import_cache: dict[Path, tuple[tuple[int, int], list[Declaration]]] = {}
_import_lock = threading.RLock()


@dataclass(slots=True)
class DiscoveredTools:
    tools: list[Declaration] = field(default_factory=list)
    json_files: list[Path] = field(default_factory=list)
    # Load errors, by file or package name.
    errors: dict[str, str] = field(default_factory=dict)


def load_python_files(paths: Iterable[str | PathLike[str]]) -> list[LocalTool]:
    """Executes the files, and returns the tools that they declare. Raises `ConfigError`."""
    tools: dict[str, Declaration] = {}
    for path in paths:
        file_declarations = import_file(Path(path))
        if not file_declarations:
            raise ConfigError(f"{path} declares no tool. Decorate a function with @remote_tool.")
        for declaration in file_declarations:
            name = declaration.name
            if tools.setdefault(name, declaration) is not declaration:
                raise ConfigError(f"{path} declares the duplicate tool name {name!r}. Rename it.")
    return [declaration.build() for declaration in tools.values()]


def import_file(path: Path) -> list[Declaration]:
    """Returns a file's declarations, executing it if new or changed. They are not made global."""
    if not path.expanduser().is_file():
        raise ConfigError(f"The tool file {path} does not exist. Check the path.")
    path = path.expanduser().resolve()
    stat = path.stat()
    file_version = (stat.st_mtime_ns, stat.st_size)
    with _import_lock:
        if path not in _import_cache or _import_cache[path][0] != file_version:
            file_tools = _load_declarations(path, is_reload=path in _import_cache)
            _import_cache[path] = file_version, file_tools
        return _import_cache[path][1]


def _load_declarations(path: Path, *, is_reload: bool) -> list[Declaration]:
    # Allow imports of sibling modules, as `python FILE` does. Appended, so they shadow nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    name = _get_module_name(path)
    # The module was imported normally, or is executing now and has called `load_tools`.
    if name in sys.modules and (not is_reload or declarations.is_collecting(name)):
        return [tool for tool in declarations.list_visible_declarations() if tool.module == name]
    with declarations.collect_declarations(name) as file_tools:
        _execute_module(name, path)
    return list(file_tools.values())


def _get_module_name(path: Path) -> str:
    """Returns the importable module name of `path` if it has one, so that it executes only once."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script and Path(script).resolve() == path:
        return sys.modules["__main__"].__name__
    if "." not in path.stem and path.stem != "__main__":
        existing_module = sys.modules.get(path.stem)
        spec = existing_module.__spec__ if existing_module else importlib.util.find_spec(path.stem)
        if spec and spec.origin and Path(spec.origin).resolve() == path:
            return path.stem
    return f"tool_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _execute_module(name: str, path: Path) -> None:
    loader = SourceFileLoader(name, str(path))
    # typeshed's loader protocol still requires the removed `load_module` method.
    spec = importlib.util.spec_from_loader(name, loader)  # type: ignore[arg-type]
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Compile the source: cached bytecode misses an edit made within the same second.
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    except (Exception, SystemExit) as error:
        sys.modules.pop(name, None)
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        if isinstance(error, SyntaxError) and not line_numbers:
            location, cause = f", line {error.lineno}", f"SyntaxError: {error.msg}."
        else:
            location = f", line {line_numbers[-1]}" if line_numbers else ""
            cause = describe_exception(error)
        raise ConfigError(f"Cannot load {path}{location}: {cause}") from error


def discover_tools(directories: Iterable[Path]) -> DiscoveredTools:
    """Imports the plugins and tool files. One that fails to load is recorded and skipped."""
    discovery = DiscoveredTools()
    for entry in entry_points(group="tooluniverse.plugins"):
        package = _import_plugin(entry.module, discovery)
        for directory in map(Path, getattr(package, "__path__", ())):
            for path in sorted(directory.glob("[!_]*.py")):
                if path.stem not in ("setup", "conftest"):
                    _import_plugin(f"{entry.module}.{path.stem}", discovery)
            discovery.json_files += _find_json_files(directory)
    for directory in directories:
        for path in sorted(directory.glob("*_tool.py")):
            try:
                discovery.tools += import_file(path)
            except ConfigError as error:
                discovery.errors[path.name] = str(error)
        discovery.json_files += _find_json_files(directory)
    return discovery


def _import_plugin(module: str, discovery: DiscoveredTools) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - another package's code
        discovery.errors[module] = f"Cannot load the plugin {module}: {describe_exception(error)}"
        return None


def _find_json_files(directory: Path) -> Iterator[Path]:
    for subdirectory in _JSON_DIRECTORIES:
        paths = sorted((directory / subdirectory).glob("*.json"))
        yield from (path for path in paths if path.name not in _IGNORED_FILES)
