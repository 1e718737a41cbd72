"""The scientific tools of ToolUniverse 1.5.7, run in a separate virtual environment."""

from pathlib import Path

from mesh_core.runtime.data_directory import get_data_directory

# Tools that execute code written by a caller or a model.
CODE_TOOLS = (
    "python_code_executor",
    "python_script_runner",
    "ToolDiscover",
    "advanced_literature_search_agent",
    "open_deep_research_agent",
    # These write caller-supplied content to a caller-supplied path, which may later be executed.
    "download_file",
    "download_binary_file",
    "convert_to_markdown",
)


def get_catalog_directory() -> Path:
    return get_data_directory().absolute() / "catalog"


def get_worker_path() -> Path:
    """Returns the worker script's path. The file exists only while the catalog is installed."""
    return get_catalog_directory() / "worker.py"


def get_missing_tool_hint(name: str) -> str:
    """Returns the next step for a caller that requested an unknown tool, or an empty string."""
    if name in CODE_TOOLS:
        return "It can execute code, so it requires `tu catalog install --allow-code-execution`."
    if get_worker_path().exists():
        return ""
    return "If it is one of ToolUniverse's scientific tools, run `tu catalog install`."
