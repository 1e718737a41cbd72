"""The process-wide registry of tools and types declared with decorators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from mesh_core.model.tool import ToolConfig
lazy from invoker_service import LocalTool

FUNCTION_TOOL_TYPE = "FunctionTool"

# An alias, because `dataclass` would evaluate a direct annotation and trigger the lazy import.
type _ToolFactory = Callable[[], LocalTool]


@dataclass(frozen=True, slots=True, eq=False)
class Declaration:
    config: ToolConfig
    # The name of the module that defines the tool.
    module: str
    # A factory, because a `LocalTool` contains the class instance and must not be shared.
    build: _ToolFactory
    # The file and line of a function's definition.
    location: tuple[str, int] | None = None
    # The module's `__spec__`, which `importlib.reload` replaces.
    module_spec: object = None

    @property
    def name(self) -> str:
        return str(self.config["name"])

    def has_name_conflict(self, other: Declaration) -> bool:
        """Two functions must not share a name, unless a notebook cell or module is re-executed."""
        if not (self.location and other.location):
            return False
        if self.module != other.module:
            return True
        is_same_file = self.location[0] == other.location[0]
        is_same_execution = is_same_file and self.module_spec is other.module_spec
        return is_same_execution and self.location != other.location


# The classes that a config's `type` can refer to.
types: dict[str, type] = {}
# The tools that every `load_tools` loads, by name.
tools: dict[str, Declaration] = {}
# The URLs of the HTTP servers that `register_mcp_tool` configured.
server_urls: list[str] = []

# The module name of the tool file being executed, and its declarations so far.
_current_file = ContextVar[tuple[str, dict[str, Declaration]]]("current_file")


def register_declaration(declaration: Declaration) -> None:
    """Registers `declaration`. Raises `ValueError` if another function has the same name."""
    module, file_tools = _current_file.get(("", {}))
    registries = [file_tools] if declaration.module == module else [file_tools, tools]
    for registry in registries:
        if (other := registry.get(declaration.name)) and declaration.has_name_conflict(other):
            raise ValueError(
                f"There is already a tool named {declaration.name!r}, in {other.module}. "
                "Rename one of the functions, or pass a unique `name=`."
            )
    for registry in registries:
        registry[declaration.name] = declaration


def list_visible_declarations() -> list[Declaration]:
    """Returns the global declarations and those of the tool file being executed."""
    _, file_tools = _current_file.get(("", {}))
    return list((tools | file_tools).values())


def is_collecting(module: str) -> bool:
    return _current_file.get(("", {}))[0] == module


@contextmanager
def collect_declarations(module: str) -> Iterator[dict[str, Declaration]]:
    """Collects the block's declarations. Those of `module` are not registered globally."""
    file_tools: dict[str, Declaration] = {}
    with _current_file.set((module, file_tools)):
        yield file_tools
