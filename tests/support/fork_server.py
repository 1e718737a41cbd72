"""Runs `tu` in a fork of a process that has already imported its third-party libraries.

Those imports are three quarters of a short command's CPU time. Each command is still a process of
its own, which imports the project's modules and exits through the interpreter's normal shutdown.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

# Not gRPC, which is not fork-safe.
_PRELOADED_MODULES = (
    "aiohttp",
    "cyclopts",
    "filelock",
    "msgspec",
    "rich.table",
    "sqlalchemy.dialects.sqlite",
    "yaml",
)
_STARTUP_VARIABLE_PREFIXES = ("PYTHON", "LANG", "LC_", "SSL_")


def _select_startup_variables(env):
    """Returns the variables that the interpreter or a preloaded module reads only once."""
    return {name: env[name] for name in env if name.startswith(_STARTUP_VARIABLE_PREFIXES)}


_STARTUP_VARIABLES = _select_startup_variables(os.environ)


def can_fork(env):
    return sys.platform == "linux" and _select_startup_variables(env) == _STARTUP_VARIABLES


def run_forked(command, env, timeout):
    """Like `subprocess.run` with `capture_output` and `text`, for a Python script's `command`."""
    connection, peer = socket.socketpair()
    with connection, tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with peer:
            descriptors = [peer.fileno(), stdout.fileno(), stderr.fileno()]
            socket.send_fds(_connect_to_server(), [b"\0"], descriptors)
        connection.settimeout(timeout)
        connection.sendall(json.dumps([command, env, str(Path.cwd())]).encode() + b"\n")
        with connection.makefile() as lines:
            pid, exit_code = int(lines.readline()), None
            try:
                exit_code = int(lines.readline())
            finally:
                if exit_code is None:
                    os.kill(pid, signal.SIGKILL)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, exit_code, stdout.read(), stderr.read())


@functools.cache
def _connect_to_server():
    connection, peer = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {k: v for k, v in os.environ.items() if not k.startswith(_STARTUP_VARIABLE_PREFIXES)}
    with peer:
        # -P keeps this directory, whose redis.py would shadow the library, off `sys.path`.
        server = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=peer,
            stdout=subprocess.DEVNULL,
            env=env | _STARTUP_VARIABLES,
        )
    atexit.register(lambda: (connection.close(), server.wait()))
    return connection


def _serve_requests():
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Reaps the children automatically.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(listener, 1, 3)[1]:
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _run_script(*_fork_command(*descriptors))
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_command(connection_descriptor, *output_descriptors):
    """Returns the request in the child. The parent reports the child's PID and exit code."""
    for target, descriptor in enumerate(output_descriptors, 1):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with socket.socket(fileno=connection_descriptor) as connection, connection.makefile() as lines:
        request = json.loads(lines.readline())
        if pid := os.fork():
            try:
                connection.sendall(b"%d\n" % pid)
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    return request


def _run_script(command, env, working_directory):
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    _serve_requests()
