"""The five meta-tools with which a model finds and runs the other tools."""

from mesh_core.meta_tools.arguments import build_page_info
from mesh_core.meta_tools.dispatch import (
    META_TOOLS,
    Query,
    decode_arguments,
    dispatch_call,
    get_configs,
    parse_call,
)
from mesh_core.meta_tools.execute_tool import GetToolInfo
from mesh_core.meta_tools.list_tools import ListTools
from mesh_core.meta_tools.search_tools import FindTools, GrepTools
