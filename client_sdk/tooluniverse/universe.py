"""`ToolUniverse`, the SDK's entry point. Most of its methods are in the mixins in `api/`."""

import asyncio
import logging
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn, Self

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import format_suggestion
from mesh_core.interfaces.invoker import Invoker
from mesh_core.runtime.data_directory import get_data_directory
from mesh_core.settings import Setting
from mesh_core.telemetry import tracing
from tooluniverse.api.inspection import InspectingMethods
from tooluniverse.api.namespace import ToolNamespace
from tooluniverse.api.tasks import TaskMethods
from tooluniverse.api.tool_loading import FileName, LoadingMethods, resolve_category_files
from tooluniverse.runtime import event_loop
from tooluniverse.runtime.dispatch import Dispatcher
from tooluniverse.runtime.environment import read_dotenv, set_log_level
from tooluniverse.runtime.invoker_runtime import InvokerRuntime
from tooluniverse.runtime.loader import Loader
from tooluniverse.runtime.tool_view import ToolView
lazy from mesh_core.rpc.tls import TlsConfig
lazy from tooluniverse.elicitation import ElicitationHandler, check_handler

log = logging.getLogger(__name__)

_SUGGESTED_OPTIONS = (
    "tool_files",
    "log_level",
    "mesh",
    "token",
    "tls",
    "workspace",
    "elicitation_handler",
)
# ToolUniverse 1.5.7 options that have no effect here, and options for unsupported features.
_CREDENTIAL_CACHE_OPTIONS = ("credential_instance_cache_size", "credential_instance_cache_ttl")
_NO_OP_OPTIONS = ("enable_name_shortening", "use_global", *_CREDENTIAL_CACHE_OPTIONS)
_UNSUPPORTED_OPTIONS = ("hooks_enabled", "hook_config", "hook_type", "profile")


class ToolUniverse(LoadingMethods, TaskMethods, InspectingMethods):
    """Loads and runs tools. An instance can be shared by threads and event loops.

    `tool_files` maps categories to JSON files; with `keep_default_tools=False`, no other category
    is loaded. `workspace` is a tool directory to load in addition to `tools/` in the data
    directory; `load_workspace=False` skips both. With `mesh="host:port"` or `TOOLUNIVERSE_MESH`,
    tools that this process did not load run in that mesh.

    `token` is the mesh's API key, and defaults to `TOOLUNIVERSE_API_TOKEN`. `tls` defaults to the
    `TOOLUNIVERSE_TLS*` variables: True is equivalent to `TOOLUNIVERSE_TLS=1`, while False and a
    `TlsConfig` override them all.

    `elicitation_handler` answers a running tool's questions. It gets an `ElicitationRequest`, and
    returns the content as a dict, or "accept", "decline" or "cancel". It may be async.
    """

    def __init__(
        self,
        tool_files: Mapping[str, FileName] | None = None,
        keep_default_tools: bool = True,
        log_level: str | int | None = None,
        *,
        mesh: str | None = None,
        token: str | None = None,
        tls: TlsConfig | bool | None = None,
        workspace: FileName | None = None,
        load_workspace: bool = True,
        elicitation_handler: ElicitationHandler | None = None,
        **other_options: object,
    ) -> None:
        _check_options(other_options)
        if not isinstance(token, str | None):
            raise TypeError(f"token must be a string, not {type(token).__name__}.")
        if tls is not None and not isinstance(tls, TlsConfig | bool):
            raise TypeError(f"tls must be True, False or a TlsConfig, not {type(tls).__name__}.")
        if elicitation_handler is not None:
            check_handler(elicitation_handler)
        directories = _open_workspace(workspace) if load_workspace else []
        set_log_level(log_level)
        tracing.configure_tracing("tooluniverse-sdk")
        address = Setting.MESH.read() if mesh is None else mesh
        token = Setting.API_TOKEN.read() if token is None else token
        files = resolve_category_files("tool_files", tool_files)
        self._runtime = InvokerRuntime(address, token, tls, elicitation_handler)
        self._view = ToolView(self._runtime)
        keeps_defaults = keep_default_tools or not files
        self._loader = Loader(self._runtime, self._view, files, directories, keeps_defaults)
        self._dispatcher = Dispatcher(self._runtime, self._view, self._loader)
        weakref.finalize(self, self._runtime.close).atexit = False

    @property
    def tools(self) -> ToolNamespace:
        return ToolNamespace(self.run, self._dispatcher, self._loader)

    def clear_cache(self) -> None:
        """Deletes this process's cached results, on disk too. A mesh has a separate cache."""
        self._runtime.get_embedded().cache.clear()

    def get_cache_stats(self) -> JsonObject:
        # Cache writes are synchronous, so none is ever pending.
        write_stats = {"async_persist": False, "pending_writes": 0}
        is_enabled = self._runtime.cache_settings.is_enabled
        return (
            {"enabled": is_enabled} | self._runtime.get_embedded().cache.get_stats() | write_stats
        )

    def dump_cache(self, namespace: str | None = None) -> Iterator[JsonObject]:
        """Yields the cached results of the tool named `namespace`, or of every tool."""
        return self._runtime.get_embedded().dump_cache(namespace)

    def as_invoker(self) -> Invoker:
        """Returns the mesh client, or else the in-process invoker restricted to the loaded tools.

        The caller's event loop must run and close it, so make no more calls through this instance.
        """
        if self._runtime.mesh_address:
            return self._runtime.get_client()
        embedded = self._runtime.get_embedded()
        embedded.declare_all_capabilities()
        embedded.snapshot.set_tool_filter(self._view.is_included)
        return embedded.service

    def close(self) -> None:
        """Closes sessions and stops subprocesses. A later call restarts them."""
        future = self._runtime.close()
        if future and not event_loop.is_current():
            future.result()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A ToolUniverse cannot be pickled. Create one in each worker process.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if future := self._runtime.close():
            await asyncio.wrap_future(future)


def _check_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name not in (*_NO_OP_OPTIONS, *_UNSUPPORTED_OPTIONS):
            hint = format_suggestion(name, _SUGGESTED_OPTIONS)
            raise TypeError(f"ToolUniverse has no option {name!r}.{hint}")
        if value and name in _UNSUPPORTED_OPTIONS:
            log.warning("%s is ignored: hooks and profiles are not supported.", name)


def _open_workspace(workspace: FileName | None) -> list[Path]:
    """Reads the `.env` files, and returns the directories to search for tools."""
    root = None if workspace is None else Path(workspace).expanduser().absolute()
    if root and not root.is_dir():
        log.warning("workspace %s is not a directory, so no tools are loaded from it.", root)
    read_dotenv(root)
    workspace_directories = [root, root / "tools"] if root else []
    return list(dict.fromkeys([get_data_directory() / "tools", *workspace_directories]))
