"""`tu.tools.NAME(...)`: exposes tools as functions."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Never

from mesh_core.model.outcome import Failure
from mesh_core.model.tool import ToolConfig
from tooluniverse.runtime.dispatch import Dispatcher
from tooluniverse.runtime.loader import Loader

_CALL_OPTIONS = frozenset({"use_cache", "validate", "stream_callback"})


class ToolFunction:
    """Calls a tool with keyword arguments. Inside a running event loop, returns a coroutine."""

    def __init__(self, run: Callable[..., Any], config: ToolConfig) -> None:
        self._run = run
        self._parameters = (config.get("parameter") or {}).get("properties") or {}
        self.__name__: str = config["name"]
        self.__doc__ = config.get("description")

    def __call__(self, /, *args: Never, **arguments: Any) -> Any:
        if args:
            keywords = ", ".join(f"{name}=..." for name in self._parameters)
            raise TypeError(f"A tool takes only keyword arguments: {self.__name__}({keywords})")
        # A tool parameter takes precedence over the call option of the same name.
        option_names = _CALL_OPTIONS.intersection(arguments).difference(self._parameters)
        options = {key: arguments.pop(key) for key in option_names}
        return self._run({"name": self.__name__, "arguments": arguments}, **options)

    def __repr__(self) -> str:
        return f"<tool {self.__name__}({', '.join(self._parameters)})>"


class ToolNamespace:
    def __init__(self, run: Callable[..., Any], dispatcher: Dispatcher, loader: Loader) -> None:
        self._run, self._dispatcher, self._loader = run, dispatcher, loader

    def __getattr__(self, name: str) -> ToolFunction:
        # Debuggers and notebooks look up private and dunder attributes.
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(error.args[0]) from None

    def __getitem__(self, name: str) -> ToolFunction:
        """Looks up a tool by `name`, which need not be a Python identifier."""
        config = self._dispatcher.describe_tool(name)
        if isinstance(config, Failure):
            raise KeyError(config.text)
        return ToolFunction(self._run, config)

    def __iter__(self) -> Iterator[str]:
        return iter(self._loader.load_configs())

    def __len__(self) -> int:
        return len(self._loader.load_configs())

    def __contains__(self, name: str) -> bool:
        return name in self._loader.load_configs()

    def __dir__(self) -> list[str]:
        return ["eager_load", "refresh", *self]

    def refresh(self) -> None:
        self._loader.reload()

    def eager_load(self, names: Iterable[str] | None = None) -> None:
        """Instantiates tool classes before their first call. `get_tool_health` reports errors."""
        configs = self._loader.load_configs()
        self._loader.instantiate_tools(configs if names is None else names)
