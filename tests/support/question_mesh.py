"""Starts `question_server` and a `tu up` in front of it, and runs `tu` on a pseudo-terminal."""

import contextlib
import os
import pty
import select
import subprocess
import sys

from tests.support.mesh import start_tu_up
from tests.support.processes import ROOT, TU, find_free_port
from tests.support.sdk import build_call, write_file
from tests.support.waiting import wait_until

CONFIRMATION = {"message": "Really?", "requestedSchema": {"type": "object", "properties": {}}}


def start_question_mesh(processes, directory):
    """The tools have the prefix `new_` for the stateless protocol, and `old_` for the others."""
    port = find_free_port()
    command = (sys.executable, "-m", "tests.support.question_server", port)
    server = processes.start(*command, env={"PYTHONPATH": str(ROOT)})
    origin = f"http://127.0.0.1:{port}"
    upstreams = [
        {"name": "new", "url": f"{origin}/both/mcp"},
        {"name": "old", "url": f"{origin}/legacy/mcp"},
        {"name": "brief", "url": f"{origin}/legacy/mcp", "policy": {"input_timeout": 0.3}},
    ]
    config = write_file(directory / "mesh.json", {"upstreams": upstreams})
    server.wait_for_port(port)
    return start_tu_up(processes, config, home=directory / "home")


def wait_for_events(universe, name, expected):
    call = build_call("new_get_events", name=name)
    wait_until(lambda: universe.run_one_function(call) == {"events": expected})


class Terminal:
    """Runs `tu` with a pseudo-terminal as its stdin and stderr, and a pipe as its stdout."""

    def __init__(self, processes, *args, env):
        self._primary, secondary = pty.openpty()
        processes.callback(os.close, self._primary)
        streams = {"stdin": secondary, "stderr": secondary, "stdout": subprocess.PIPE}
        self.process = processes.start(TU, *args, env=env | {"TERM": "xterm"}, **streams)
        os.close(secondary)
        self._output, self._offset = b"", 0

    @property
    def output(self):
        return self._output.decode(errors="replace")

    def wait_for_text(self, text):
        while (index := self._output.find(text.encode(), self._offset)) < 0:
            assert self._read_output(), f"{text!r} is not in {self.output!r}"
        self._offset = index + len(text.encode())

    def answer_prompt(self, prompt, line):
        self.wait_for_text(prompt)
        os.write(self._primary, line if isinstance(line, bytes) else f"{line}\n".encode())

    def wait_for_exit(self):
        """Returns the exit code and stdout."""
        while self._read_output():
            pass
        return self.process.wait(30), self.process.stdout.read().decode()

    def _read_output(self):
        assert select.select([self._primary], [], [], 60)[0], self.output
        # On Linux, a read fails with EIO once the other end is closed.
        with contextlib.suppress(OSError):
            self._output += (chunk := os.read(self._primary, 4096))
            return bool(chunk)
        return False
