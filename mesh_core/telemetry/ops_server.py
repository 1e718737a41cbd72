"""Unauthenticated probes and metrics, on the service's loop so that a stall fails `/healthz`."""

from collections.abc import Callable

from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router

from mesh_core.runtime.http_server import HttpServer
from mesh_core.runtime.network import is_loopback
lazy from mesh_core.telemetry import exposition

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1", "[::1]")


class OpsServer(HttpServer):
    def __init__(self, host: str, port: int, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready
        self.routes = [
            Route("/healthz", self._handle_healthz),
            Route("/readyz", self._handle_readyz),
            Route("/metrics", self._handle_metrics),
        ]
        # On loopback, any other Host header indicates DNS rebinding.
        hosts = [*_LOOPBACK_HOSTS, host] if is_loopback(host) else ["*"]
        super().__init__(TrustedHostMiddleware(Router(self.routes), hosts), host, port)

    async def stop(self, grace: float = 1.0) -> None:
        await super().stop(grace)

    async def _handle_healthz(self, _: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def _handle_readyz(self, _: Request) -> Response:
        if self._is_ready():
            return PlainTextResponse("ready\n")
        return PlainTextResponse("not ready\n", 503)

    async def _handle_metrics(self, _: Request) -> Response:
        return Response(exposition.render_metrics(), media_type=exposition.CONTENT_TYPE)
