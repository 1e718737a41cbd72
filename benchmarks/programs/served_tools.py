"""The benchmark upstream's tools, as Python functions for `tu serve`."""

from benchmarks import upstream
from tooluniverse import remote_tool


@remote_tool
def echo(text: str) -> str:
    """Returns `text`."""
    return text


@remote_tool
def blob(size: int) -> str:
    """Returns `size` characters."""
    return upstream.build_blob(size)
