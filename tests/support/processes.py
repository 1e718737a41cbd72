"""Real subprocesses for tests and benchmarks, which are always terminated afterwards."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fork_server import can_fork, run_forked
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]
TU = str(Path(sys.executable).with_name("tu"))

# Below the ephemeral port range, so that a stopped server's port stays free. Each test process uses
# its own block of ports.
_port_offsets = itertools.count()
_PORT_BLOCK_SIZE = 400
_FIRST_PORT = 10_000 + os.getpid() % 55 * _PORT_BLOCK_SIZE


def find_free_port():
    for _ in range(_PORT_BLOCK_SIZE):
        port = _FIRST_PORT + next(_port_offsets) % _PORT_BLOCK_SIZE
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def find_program(name):
    """Returns the path of an external program. Skips the test if it is not installed."""
    postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    directories = [ROOT / ".tools/conda/bin", *postgres, os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(map(str, directories))) or pytest.skip(
        f"{name} is not installed"
    )


def run_tu(*args, env=None, **options):
    """Runs `tu` with `args`, and waits for it to exit."""
    command, env = [TU, *map(str, args)], os.environ | (env or {})
    if not options and can_fork(env):
        return run_forked(command, env, timeout=90)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=90, **options)


class Process(subprocess.Popen):
    def __init__(self, command, log, env, **options):
        self.log = log
        with log.open("wb") as output:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            super().__init__(
                list(map(str, command)),
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | env,
                start_new_session=True,
                **defaults | options,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, condition):
        """Waits for `condition` while the process runs. A failure includes the process's output."""
        try:
            wait_until(lambda: condition() or self.poll() is not None, timeout=90)
        finally:
            assert condition(), f"{self.args} (exit {self.poll()}):\n{self.output[-4000:]}"
        return self

    def wait_for_port(self, port):
        return self.wait_for(lambda: is_listening(port))

    def stop(self, stop_signal=signal.SIGTERM):
        self.send_signal(stop_signal)
        return self.wait(60)


class Processes(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self._log_numbers = itertools.count()

    def start(self, *command, env=None, **options):
        log = self._directory / f"process-{next(self._log_numbers)}.log"
        process = self.enter_context(Process(command, log, env or {}, **options))
        self.callback(_terminate_process, process)
        return process


def _terminate_process(process):
    # SIGTERM first, so that the process can stop its own subprocesses.
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)
