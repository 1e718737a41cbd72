"""Runs HAProxy with retries and health checks, and no knowledge of the upstream's capacity."""

import csv
import os
import shutil
import sys

import aiohttp

from benchmarks.environment import Server
from tests.support.processes import find_free_port

_DEFAULTS = """\
global
    maxconn 2000

defaults
    mode http
    timeout connect 5s
    timeout client 300s
    timeout server 300s
    balance leastconn
    retries 3
    retry-on all-retryable-errors
    option redispatch 1
    # A request is retried only if its whole body is buffered.
    option http-buffer-request
    option abortonclose
    option httpchk
    http-check send meth POST uri /mcp ver HTTP/1.1 hdr Host localhost \
hdr Content-Type application/json body '{"jsonrpc":"2.0","id":0,"method":"ping"}'
    http-check expect status 200
    default-server check inter 2s fall 3 rise 2
"""


def find_haproxy():
    search_path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    return shutil.which("haproxy", path=search_path) or sys.exit(
        "haproxy is not installed. Run `apt-get install haproxy`, or pass --mesh-only."
    )


def start_haproxy(testbed, upstreams, directives):
    """`upstreams` is a list of each upstream's replicas. Returns a `Server` for each upstream."""
    ports = [find_free_port() for _ in upstreams]
    sections = [_DEFAULTS]
    for index, (port, replicas) in enumerate(zip(ports, upstreams, strict=True)):
        servers = [f"server r{replica.port} 127.0.0.1:{replica.port}" for replica in replicas]
        lines = [f"bind 127.0.0.1:{port}", "stats uri /stats", *directives, *servers]
        sections.append("\n    ".join([f"listen up{index}", *lines]) + "\n")
    config_path = testbed.directory / "haproxy.cfg"
    config_path.write_text("\n".join(sections))
    process = testbed.start(find_haproxy(), "-db", "-f", config_path).wait_for_port(ports[-1])
    return [Server("HAProxy", f"http://127.0.0.1:{port}/mcp", [process]) for port in ports]


async def fetch_server_status(server):
    """Returns the first replica's row of the statistics page."""
    async with aiohttp.request("GET", f"{server.origin}/stats;csv") as response:
        rows = csv.DictReader((await response.text()).splitlines())
    return next(row for row in rows if row["svname"] not in ("FRONTEND", "BACKEND"))
