"""Measures the memory baseline of the mesh's libraries: each is used once, with no mesh code.

Prints the resident set size in bytes. Usage: library_baseline.py HTTP_PORT GRPC_PORT
"""

import asyncio
import sys
from pathlib import Path

import aiohttp
import cyclopts
import grpc
import jsonschema_rs
import msgspec
import sqlalchemy
import uvicorn
import uvloop
from fastmcp import FastMCP
from grpc_health.v1 import health, health_pb2_grpc


class Server(FastMCP):
    def _warm_request_imports(self):
        """Disabled, as in the bridge."""


async def run_servers(http_port: int, grpc_port: int):
    rpc = grpc.aio.server()
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), rpc)
    rpc.add_insecure_port(f"127.0.0.1:{grpc_port}")
    await rpc.start()
    with sqlalchemy.create_engine("sqlite:///alone.db").begin() as connection:
        connection.exec_driver_sql("CREATE TABLE tools (name)")
    assert jsonschema_rs.validator_for({"type": "object"}).is_valid({})

    app = Server().http_app(stateless_http=True)
    http = uvicorn.Server(uvicorn.Config(app, port=http_port, log_level="error"))
    server_task = asyncio.create_task(http.serve())
    while not http.started:
        await asyncio.sleep(0.05)
    ping = msgspec.json.encode({"jsonrpc": "2.0", "id": 1, "method": "ping"})
    headers = {"Content-Type": "application/json", "Accept": "*/*"}
    url = f"http://127.0.0.1:{http_port}/mcp"
    async with aiohttp.request("POST", url, data=ping, headers=headers) as response:
        assert b'"result"' in await response.read()

    print(int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024)
    http.should_exit = True
    await server_task
    await rpc.stop(0)


def main(http_port: int, grpc_port: int):
    uvloop.run(run_servers(http_port, grpc_port))


cyclopts.App(default_command=main)(sys.argv[1:])
