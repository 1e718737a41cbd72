"""Installs the peers' virtual environments under .tools/ on first use."""

import subprocess
import sys
from pathlib import Path

from tests.support import reference_install
from tests.support.processes import ROOT

REFERENCE_BIN, PROXY_BIN = reference_install.REFERENCE_DIRECTORY / "bin", ROOT / ".tools/proxy/bin"
_PROXY_REQUIREMENTS = ["fastmcp==4.2.12", "uvloop", "httptools"]


def install_peers():
    """Requires network access, so call it before `isolate_network`."""
    if not (REFERENCE_BIN / "tu").exists():
        reference_install.install_reference()
    install_proxy()


def install_proxy():
    if not (PROXY_BIN / "fastmcp").exists():
        uv, directory = Path(sys.executable).with_name("uv"), PROXY_BIN.parent
        print(f"Installing the FastMCP proxy in {directory}", flush=True)
        subprocess.run([uv, "venv", "-q", "--clear", "-p", sys.executable, directory], check=True)
        install_command = [uv, "pip", "install", "-q", "--compile-bytecode", "-p", directory]
        subprocess.run([*install_command, *_PROXY_REQUIREMENTS], check=True)
