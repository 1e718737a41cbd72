import re
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import ROOT
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_demo_fails_only_direct_calls_and_leaks_no_process():
    command = [sys.executable, "-m", "benchmarks.demo"]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as demo:
        # Three replicas and the mesh.
        children = wait_until(
            lambda: len(processes := demo.children()) == 4 and processes, timeout=90
        )
        # The last phase replaces every replica.
        children += wait_until(
            lambda: len(processes := set(demo.children()) - set(children)) == 3 and list(processes),
            timeout=90,
        )
        output, _ = demo.communicate(timeout=90)

    assert demo.returncode == 0
    summary = re.search(r"Failed calls: (\d+) of ([\d,]+) direct, 0 of \2 through the mesh", output)
    assert summary, output
    assert 0 < int(summary[1]) < int(summary[2].replace(",", "")) / 3
    assert not any(child.is_running() for child in children)
