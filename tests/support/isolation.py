"""Runs a command in a network namespace with only loopback, so it is unreachable from outside.

Its only egress is one loopback port, which a Unix socket forwards to the same port outside.
"""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, find_program
from tests.support.tcp_proxy import build_forwarder


def start_isolation(processes, directory, port):
    """Starts the forwarder, and returns the command prefix that enters the namespace."""
    user_flags = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    unshare = [find_program("unshare"), "--net", *user_flags]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this system allows no private namespaces")
    socket_path = directory / "sock"
    forwarder_command = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", __name__]
    forwarder_command += [socket_path, port]
    processes.start(*forwarder_command).wait_for(socket_path.exists)
    script = f'{find_program("ip")} link set lo up; exec "$@"'
    return [*unshare, "sh", "-ec", script, "sh", *forwarder_command]


async def _run_forwarder(socket_path, port, *command):
    if not command:
        forwarder = build_forwarder(lambda: asyncio.open_connection("127.0.0.1", port))
        await (await asyncio.start_unix_server(forwarder, socket_path)).serve_forever()
    await asyncio.start_server(
        build_forwarder(lambda: asyncio.open_unix_connection(socket_path)), "127.0.0.1", port
    )
    process = await asyncio.create_subprocess_exec(*command)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, process.terminate)
    return await process.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(_run_forwarder(*sys.argv[1:])))
