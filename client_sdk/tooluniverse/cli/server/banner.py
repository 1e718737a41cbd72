"""The banner that a server prints when it is ready: its addresses and an example command."""

import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.tool import ToolConfig

_join_command = subprocess.list2cmdline if sys.platform == "win32" else shlex.join


def format_banner(
    url: str, address: str, link: str, tools: Sequence[ToolConfig], *, needs_key: bool
) -> str:
    """Returns the banner. `link` is the console's one-time sign-in URL, or empty."""
    console = f"{url}/console/  (sign in with an API key)"
    console = f"{link}  (signs you in once)" if link else console
    server: JsonObject = {"type": "http", "url": f"{url}/mcp"}
    if needs_key:
        server["headers"] = {"Authorization": "Bearer YOUR_KEY"}
    return f"""\
ToolUniverse Mesh is up. Ctrl-C stops it.

  MCP      {url}/mcp  (five meta-tools instead: {url}/mcp/compact)
  gRPC     {address}
  Console  {console}

Paste this into your MCP client's config:

  {json.dumps({"mcpServers": {"tooluniverse": server}})}

Try this in another terminal:

  {_join_command(_build_example_command(tools, address))}"""


def _build_example_command(tools: Sequence[ToolConfig], address: str) -> list[str]:
    program = Path(sys.argv[0]).absolute()
    tu = "tu" if shutil.which("tu") == str(program) else str(program)
    for tool in tools:
        match tool.get("test_examples"):
            case [dict(example), *_]:
                return [tu, "run", tool["name"], json.dumps(example), "--mesh", address]
    return [tu, "list", "--mode", "basic", "--mesh", address]
