"""An invoker and a bridge, with fastmcp serving every request. Usage: slow_path.py PORT URL"""

import asyncio
import sys

import uvloop

from invoker_service.service import InvokerService
from invoker_service.telemetry import Telemetry
from mcp_bridge.bridge import Bridge, BridgeOptions
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.runtime.http_server import HttpServer
from mesh_core.telemetry import logs


async def main(port, url):
    logs.configure_logging("info", json=True)
    invoker = InvokerService(observer=Telemetry())
    invoker.update_overlay(upstreams=[UpstreamSpec("up", (url,))])
    await invoker.discover()
    bridge = Bridge(invoker, None, BridgeOptions(fast_path=False))
    async with bridge.run():
        await HttpServer(bridge.app, "127.0.0.1", int(port)).start()
        await asyncio.Future()


uvloop.run(main(*sys.argv[1:]))
