"""A per-test Redis server that can be stopped, suspended and restarted."""

import signal
import tempfile
from pathlib import Path

import redis

from tests.support.processes import find_free_port, find_program


class RedisServer:
    def __init__(self, processes, *flags, config_path=None):
        self._processes = processes
        self._arguments = [config_path] if config_path else []
        self._flags = flags
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.directory = Path(processes.enter_context(tempfile.TemporaryDirectory(prefix="redis-")))
        self.start()

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", *self._flags]
        command = [find_program("redis-server"), *self._arguments, *flags]
        # Replication and Cluster write files to the working directory.
        self.process = self._processes.start(*command, cwd=self.directory).wait_for_port(self.port)

    def execute(self, *command):
        with redis.Redis("127.0.0.1", self.port, decode_responses=True) as client:
            return client.execute_command(*command)

    def stop(self):
        self.process.stop(signal.SIGKILL)

    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)
