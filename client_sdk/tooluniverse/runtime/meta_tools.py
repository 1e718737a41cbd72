"""Handles calls to the meta-tools, which are run by name like any other tool."""

from copy import deepcopy

from mesh_core import meta_tools
from mesh_core.errors import ConfigError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, NativeResult, Outcome, Reason, Success
from tooluniverse.runtime.tool_view import ToolView
from tooluniverse.tool_formats import to_prompt_format

_KEYWORD_FINDER = "Tool_Finder_Keyword"
NAMES = frozenset({*meta_tools.META_TOOLS, _KEYWORD_FINDER})


def handle_call(call: Call, view: ToolView) -> Outcome | None:
    """Runs a meta-tool. For `execute_tool`, rewrites `call` to the inner call and returns None."""
    is_keyword_finder = call.tool == _KEYWORD_FINDER
    if is_keyword_finder:
        items = meta_tools.decode_arguments(call).items()
        arguments = {"query" if key == "description" else key: value for key, value in items}
        call = Call("find_tools", arguments, call.principal)
    try:
        if (query := meta_tools.dispatch_call(call)) is None:
            return None
        if isinstance(query, meta_tools.FindTools):
            tools = view.search(query.query, query.limit, 0, query.categories).tools
        else:
            tools = [*view.get_configs().values()]
        value = [*map(to_prompt_format, tools)] if is_keyword_finder else query.run(tools)
    except ConfigError as error:
        return Failure(Reason.INVALID_ARGUMENTS, str(error))
    return Success(NativeResult(deepcopy(value)))
