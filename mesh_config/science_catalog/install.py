"""Installs and removes the catalog. The registry changes last, so a failure stores nothing."""

import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import NoReturn

import msgspec

from invoker_service import BackendContext, McpBackend
from mesh_config.science_catalog import CODE_TOOLS, get_catalog_directory, get_worker_path
from mesh_config.science_catalog.worker import VERSION as VERSION
from mesh_config.tool_names import read_record
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, UnavailableError
from mesh_core.interfaces.registry import Kind, Record, Ref, Registry
from mesh_core.model import meta_keys
from mesh_core.model.upstream import Manifest, UpstreamSpec
from mesh_core.runtime.data_directory import write_private_file

UPSTREAM_NAME = "catalog"


def build_environment(directory: Path, report_progress: Callable[[str], None]) -> Path:
    """Returns the interpreter's path. A rerun resumes, and keeps packages that the user added."""
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    python = directory / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    report_progress("Creating an environment")
    # An upgraded or removed Python leaves a dangling symlink.
    venv = [sys.executable, "-I", "-m", "venv", *([] if python.exists() else ["--clear"])]
    _run_command([*venv, str(directory)], report_progress)
    pip = [str(python), "-I", "-m", "pip", "--disable-pip-version-check", "--no-input", "install"]
    _run_command([*pip, "--no-deps", f"tooluniverse=={VERSION}"], report_progress)
    _run_command([*pip, "--no-warn-conflicts", *_read_requirements(python)], report_progress)
    return python


def _read_requirements(python: Path) -> list[str]:
    """Returns ToolUniverse 1.5.7's requirements, unpinning faiss, whose pin lacks a 3.15 build."""
    script = r"from importlib.metadata import requires; print(*requires('tooluniverse'), sep='\n')"
    lines = subprocess.check_output([python, "-I", "-c", script], text=True).splitlines()
    requirements = (line for line in lines if "extra ==" not in line)
    return [line.replace("faiss-cpu==", "faiss-cpu>=") for line in requirements]


def _run_command(command: list[str], report_progress: Callable[[str], None]) -> None:
    output_tail: deque[str] = deque(maxlen=12)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        assert process.stdout
        for line in process.stdout:
            output_tail.append(line)
            report_progress(line.strip())
    if process.returncode:
        hint = "Fix the error and rerun this command."
        raise UnavailableError(f"`{command[3]}` failed:\n{''.join(output_tail)}{hint}")


async def get_stored_upstream(registry: Registry) -> UpstreamSpec | None:
    """Raises `ConfigError` if another upstream has the catalog's name."""
    spec = await read_record(registry, Kind.UPSTREAM, UPSTREAM_NAME, UpstreamSpec)
    worker_path = get_worker_path().parts[-2:]
    if spec and not any(Path(argument).parts[-2:] == worker_path for argument in spec.command):
        hint = f"Run `tu disconnect {UPSTREAM_NAME}` first."
        raise ConfigError(f"Another upstream is named {UPSTREAM_NAME!r}. {hint}")
    return spec


async def register_catalog(registry: Registry, python: Path, *, code_execution: bool) -> Manifest:
    """Stores the upstream and its manifest, so that listing tools starts no subprocess."""
    command = (str(python), "-I", str(get_worker_path()), *(() if code_execution else CODE_TOOLS))
    default_spec = UpstreamSpec(
        UPSTREAM_NAME, command=command, prefix="", shared=True, handshake_timeout=120.0
    )
    # Preserve the user's settings for this upstream.
    stored_spec = await get_stored_upstream(registry)
    spec = msgspec.structs.replace(stored_spec or default_spec, command=command)
    worker_source = files(__package__).joinpath("worker.py").read_text("utf-8")
    write_private_file(get_worker_path(), worker_source)
    try:
        manifest = await _read_manifest(spec)
        variables = {*spec.pass_env, *_get_declared_variables(manifest)}
        spec = msgspec.structs.replace(spec, pass_env=tuple(sorted(variables)))
        manifest = msgspec.structs.replace(manifest, source=spec.source)
        puts = {Kind.UPSTREAM: spec, Kind.MANIFEST: manifest}
        await registry.apply([Record(k, UPSTREAM_NAME, jsonio.encode(v)) for k, v in puts.items()])
        stored_spec = spec
    finally:
        if stored_spec is None:
            get_worker_path().unlink()
    return manifest


async def _read_manifest(spec: UpstreamSpec) -> Manifest:
    backend = McpBackend(BackendContext(spec, UPSTREAM_NAME, _reject_http, lambda: None))
    try:
        return await backend.read_manifest()
    finally:
        await backend.close()


def _reject_http() -> NoReturn:
    raise AssertionError("a stdio upstream makes no HTTP request")


def get_tool_config(tool: JsonObject) -> JsonObject:
    """Returns the config keys that the worker put in the tool definition's `_meta`."""
    config: JsonObject = tool["_meta"][meta_keys.CONFIG]
    return config


def _get_declared_variables(manifest: Manifest) -> set[str]:
    configs = map(get_tool_config, manifest.tools)
    keys = "required_api_keys", "optional_api_keys"
    return {name for config in configs for key in keys for name in config.get(key, ())}


async def remove_catalog(registry: Registry) -> bool:
    """Returns whether the upstream or its directory existed."""
    if stored_spec := await get_stored_upstream(registry):
        await registry.apply(deletes=[Ref(Kind.UPSTREAM, UPSTREAM_NAME)])
    if has_directory := get_catalog_directory().exists():
        shutil.rmtree(get_catalog_directory())
    return has_directory or stored_spec is not None
