"""The replicas behind an address list or a DNS name, and failover between them.

gRPC's own load balancing hides which replica served a call, and re-resolves DNS only when a
connection fails. Caller affinity and shared streams need the replica; scaling out needs fresh DNS.
"""

import asyncio
import math
import re
import secrets
import socket
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from grpc import aio

from mesh_core.errors import ConfigError, MeshError, UnavailableError
from mesh_core.rpc.channel_options import CHANNEL_OPTIONS
from mesh_core.rpc.errors import UnreachableError, build_unreachable_error, convert_rpc_error
from mesh_core.rpc.tls import TlsConfig
from mesh_core.runtime.network import join_address

Resolver = Callable[[str], Awaitable[Sequence[str]]]

# How long to retry while no replica is reachable. It exceeds a channel's maximum back-off, so a
# running server is never reported as down.
_RETRY_TIMEOUT_SECONDS = 1.0
RETRY_INTERVAL_SECONDS = 0.1
# The timeout, in seconds, of every request other than a tool call.
TIMEOUT_SECONDS = 60.0
_LOOKUP_INTERVAL_SECONDS = 2.0
_LOOKUP_TIMEOUT_SECONDS = 5.0

_ADDRESS_PATTERN = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


def split_addresses(address_list: str) -> list[tuple[str, int]]:
    """Raises `ConfigError` unless `address_list` is `host:port[,host:port...]`."""
    targets = []
    for address in address_list.split(","):
        match = _ADDRESS_PATTERN.fullmatch(address.strip())
        if not match or not 0 < int(match[3]) < 65536:
            hint = "Use host:port, such as 127.0.0.1:50051, or a comma-separated list."
            raise ConfigError(f"{address.rpartition('@')[2][:100]!r} is not a gRPC address. {hint}")
        targets.append((match[1] or match[2], int(match[3])))
    return targets


async def resolve_host(host: str) -> Sequence[str]:
    entries = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in entries]


@dataclass(eq=False)
class Replica:
    """Keep a reference while using `channel`, which closes when it is garbage collected."""

    # `ip:port`, which is the same for every client.
    address: str
    channel: aio.Channel
    # The `authorization` header, to send with each RPC.
    metadata: tuple[tuple[str, str], ...] = field(repr=False)
    # For example `the registry at host:port`.
    label: str
    # DNS no longer lists this replica. Its in-flight calls may finish.
    is_removed: bool = False


class ReplicaSet:
    """Connects on first use, and is then bound to that event loop."""

    def __init__(
        self, service: str, address: str, token: str, tls: TlsConfig | None, resolver: Resolver
    ) -> None:
        token = token.strip()
        if not (token.isascii() and token.isprintable()):
            raise ConfigError("The API key has non-ASCII or control characters. Check its value.")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self.members: list[Replica] = []
        # Some replica has responded, so the address is not mistyped. False again after `close`.
        self.was_reached = False
        self._service = service
        self._targets: dict[tuple[str, int], dict[str, Replica]] = {
            target: {} for target in split_addresses(address)
        }
        self._credentials = tls.build_channel_credentials() if tls else None
        self._server_name = tls.server_name if tls else ""
        self._resolver = resolver
        self._live_replicas: weakref.WeakSet[Replica] = weakref.WeakSet()
        self._lookup_task: asyncio.Task[None] | None = None
        self._next_lookup_at = 0.0
        self._lookup_error = ""
        # Each client prefers one replica, which spreads load and keeps its reads consistent.
        self._default_affinity_key = secrets.token_hex(8)

    def refresh(self, *, force: bool = False) -> asyncio.Task[None]:
        """Starts a background DNS lookup if one is due or `force` is set."""
        is_due = force or time.monotonic() >= self._next_lookup_at
        if self._lookup_task is None or (is_due and self._lookup_task.done()):
            self._next_lookup_at = time.monotonic() + _LOOKUP_INTERVAL_SECONDS
            self._lookup_task = asyncio.create_task(self._resolve_targets())
        return self._lookup_task

    async def run_with_retries[Result](
        self,
        attempt: Callable[[list[Replica]], Awaitable[Result]],
        transient_error: type[MeshError],
        affinity_key: str = "",
        deadline: float | None = None,
    ) -> Result:
        """Calls `attempt` with the ranked replicas, and again while it raises `transient_error`."""
        deadline = min(time.monotonic() + _RETRY_TIMEOUT_SECONDS, deadline or math.inf)
        force_lookup = not self.members
        while True:
            replicas = await self._rank_replicas(affinity_key, force_lookup=force_lookup)
            try:
                result = await attempt(replicas)
            except transient_error:
                if time.monotonic() >= deadline:
                    raise
            else:
                self.was_reached = bool(self._targets)
                return result
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
            force_lookup = True

    async def send_request[Response](
        self, request: Callable[[Replica], Awaitable[Response]], affinity_key: str = ""
    ) -> Response:
        """Returns the first response from any replica. `request` must be idempotent."""

        async def try_replicas(replicas: list[Replica]) -> Response:
            errors: list[MeshError] = []
            for replica in replicas:
                try:
                    return await request(replica)
                except aio.AioRpcError as status:
                    errors.append(convert_rpc_error(status, replica.label))
                if not isinstance(errors[-1], UnavailableError):
                    raise errors[-1]
            # An error response is more informative than a connection failure.
            raise min(reversed(errors), key=lambda error: isinstance(error, UnreachableError))

        return await self.run_with_retries(try_replicas, UnreachableError, affinity_key)

    async def call_unary[Request, Response](
        self,
        get_method: Callable[[aio.Channel], aio.UnaryUnaryMultiCallable[Request, Response]],
        request: Request,
    ) -> Response:
        """`send_request` for a unary method, with the API key and the default timeout."""
        return await self.send_request(
            lambda r: get_method(r.channel)(request, metadata=r.metadata, timeout=TIMEOUT_SECONDS)
        )

    async def stream_responses[Response](
        self, start_stream: Callable[[Replica], aio.UnaryStreamCall[Any, Response]]
    ) -> AsyncGenerator[Response]:
        """Yields from the first replica that sends a message. Always ends with an exception."""

        async def open_stream(replica: Replica) -> tuple[Replica, Any, Any]:
            stream = start_stream(replica)
            return replica, stream, await stream.read()

        replica, stream, message = await self.send_request(open_stream)
        try:
            while message is not aio.EOF:
                yield message
                message = await stream.read()
        except aio.AioRpcError as status:
            raise convert_rpc_error(status, replica.label) from None
        finally:
            stream.cancel()
        raise build_unreachable_error(replica.label, "it ended the stream")

    async def close(self) -> None:
        """Also clears the targets, so that a request that is still retrying cannot reconnect."""
        if self._lookup_task:
            self._lookup_task.cancel()
        self.members, self._targets, self.was_reached = [], {}, False
        self._lookup_error = f"The connection to the {self._service} was closed."
        for replica in list(self._live_replicas):
            await replica.channel.close()

    async def _rank_replicas(self, affinity_key: str, *, force_lookup: bool) -> list[Replica]:
        """Sorts by rendezvous hash, so that losing a replica remaps no other replica's keys."""
        lookup = self.refresh(force=force_lookup)
        if force_lookup:
            await asyncio.wait([lookup])
        if not self.members:
            raise UnreachableError(self._lookup_error)
        seed = affinity_key or self._default_affinity_key
        return sorted(self.members, key=lambda r: sha256(f"{seed} {r.address}".encode()).digest())

    async def _resolve_targets(self) -> None:
        await asyncio.gather(*(self._resolve_target(host, port) for host, port in self._targets))

    async def _resolve_target(self, host: str, port: int) -> None:
        name = join_address(host, port)
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS):
                addresses = {join_address(ip, port) for ip in await self._resolver(host)}
        except OSError, UnicodeError:
            # Retain the previous addresses, which may still be valid.
            cause = f"DNS has no address for {host}. Check the name."
            self._lookup_error = f"Cannot reach the {self._service} at {name}: {cause}"
            return
        replica_map = self._targets[host, port]
        for address in replica_map.keys() - addresses:
            replica_map.pop(address).is_removed = True
        for address in addresses - replica_map.keys():
            replica_map[address] = self._connect(name, address)
        self.members = [r for replicas in self._targets.values() for r in replicas.values()]

    def _connect(self, name: str, address: str) -> Replica:
        target = f"{'ipv6' if address.startswith('[') else 'ipv4'}:{address}"
        # Verify the certificate against the configured host name, not the resolved address.
        options = (*CHANNEL_OPTIONS, ("grpc.default_authority", self._server_name or name))
        if self._credentials:
            channel = aio.secure_channel(target, self._credentials, options)
        else:
            channel = aio.insecure_channel(target, options)
        replica = Replica(address, channel, self._metadata, f"the {self._service} at {name}")
        self._live_replicas.add(replica)
        return replica
