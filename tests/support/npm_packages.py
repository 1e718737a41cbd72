"""The npm packages of tests/node, which `make tools` installs."""

import pytest

from tests.support.processes import ROOT, find_program

NODE_DIRECTORY = ROOT / "tests/node"


def build_node_command(package, script="dist/index.js"):
    """Returns the command that runs `package`. Skips the test if it or Node is not installed."""
    path = NODE_DIRECTORY / "node_modules/@modelcontextprotocol" / package / script
    if not path.exists():
        pytest.skip(f"@modelcontextprotocol/{package} is not installed")
    return [find_program("node"), str(path)]
