import plistlib
import subprocess
import sys
from pathlib import Path

import pytest

from mcp_bridge.tunnel_agent.service_managers import Launchd, Systemd
from mesh_core.errors import ConfigError
from tests.support.processes import find_program

SPECIAL_CHARACTERS_ARGUMENT = '--name=50% "$HOME" \\ <b>'
COMMAND = [sys.executable, "-m", "module", SPECIAL_CHARACTERS_ARGUMENT]


def test_systemd_accepts_the_unit_and_expands_nothing_in_it(tmp_path):
    unit = tmp_path / Systemd().get_unit_path("lab").name
    unit.write_text(Systemd().render_unit("lab", COMMAND, tmp_path / "100% mine"))

    result = subprocess.run([find_program("systemd-analyze"), "verify", unit], capture_output=True)

    assert result.returncode == 0 and unit.name.encode() not in result.stderr, result.stderr
    assert r'"--name=50%% \"$$HOME\" \\ <b>"' in unit.read_text()


def test_newline_cannot_inject_a_directive():
    with pytest.raises(ConfigError):
        Systemd().render_unit("lab", [*COMMAND, "x\nExecStartPre=/bin/false"], Path("/"))


def test_launchd_job_preserves_each_argument():
    job = plistlib.loads(Launchd().render_unit("lab", COMMAND, Path("/work dir")).encode())

    assert (job["Label"], job["ProgramArguments"]) == ("tooluniverse.share.lab", COMMAND)
    assert job["RunAtLoad"] and job["KeepAlive"] == {"SuccessfulExit": False}
