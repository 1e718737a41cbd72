"""Installs the reference ToolUniverse release under .tools/, as `tu catalog install` does."""

import shutil

from mesh_config.science_catalog.install import build_environment
from tests.support.processes import ROOT

REFERENCE_DIRECTORY = ROOT / ".tools/original"


def install_reference():
    print(f"Installing the reference ToolUniverse in {REFERENCE_DIRECTORY}", flush=True)
    try:
        build_environment(REFERENCE_DIRECTORY, report_progress=lambda _: None)
    except BaseException:
        # Scripts are installed before dependencies, so a partial install would be detected as
        # complete.
        shutil.rmtree(REFERENCE_DIRECTORY, ignore_errors=True)
        raise


if __name__ == "__main__":
    install_reference()
