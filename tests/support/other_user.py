"""A TCP proxy that runs as another OS user and adds no header, like a reverse proxy's worker."""

import asyncio
import os
import sys

lazy import pytest

from tests.support.tcp_proxy import TcpProxy
lazy from tests.support.processes import ROOT, find_free_port

OTHER_UID = 65534


def start_proxy_as_other_user(processes, port, host="127.0.0.1"):
    """Returns the proxy's loopback port. Skips the test unless it runs as root on Linux."""
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("starting a process as another OS user needs root on Linux")
    proxy_port = find_free_port()
    command = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", __name__]
    process = processes.start(*command, proxy_port, host, port)
    process.wait_for(lambda: "ready" in process.output)
    return proxy_port


async def _serve_proxy(proxy_port, host, port):
    async with TcpProxy(port, host, proxy_port):
        # Switch after the imports, since that user may be unable to read the virtual environment.
        os.setuid(OTHER_UID)
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve_proxy(int(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
