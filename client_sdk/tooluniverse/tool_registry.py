"""The `@register_tool` decorator, which registers a class as a tool."""

from collections.abc import Callable
from functools import partial
from typing import overload

from mesh_core.encoding.jsonio import JsonObject
from tooluniverse.authoring import declarations
from tooluniverse.authoring.classes import build_class_tool, check_class, complete_config
from tooluniverse.authoring.declarations import Declaration


@overload
def register_tool[C: type](tool_type_name: C) -> C: ...
@overload
def register_tool[C: type](
    tool_type_name: str | None = None, config: JsonObject | None = None
) -> Callable[[C], C]: ...
def register_tool[C: type](
    tool_type_name: C | str | None = None, config: JsonObject | None = None
) -> C | Callable[[C], C]:
    """Registers a class that has `run(self, arguments)`, and returns it unchanged.

    `tool_type_name` defaults to the class name. With `config`, `load_tools` loads it as a tool;
    without, it is a type that JSON configs can refer to.
    """
    if not isinstance(tool_type_name, str | None):
        return register_tool()(tool_type_name)

    def register_class(cls: C) -> C:
        check_class(cls)
        type_name = tool_type_name or cls.__name__
        if config is not None:
            tool_config = complete_config(config, type_name)
            build = partial(build_class_tool, cls, tool_config)
            declarations.register_declaration(Declaration(tool_config, cls.__module__, build))
        declarations.types[type_name] = cls
        return cls

    return register_class


def get_tool_registry() -> dict[str, type]:
    """Returns the registered classes, by type name."""
    return dict(declarations.types)
