"""Checks that a request without an API key comes directly from this process's OS user."""

import os
import re
import socket
import struct
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from mesh_core.errors import UnauthenticatedError

type IpAddress = IPv4Address | IPv6Address
# Host and port, as in an ASGI scope.
type SocketAddress = tuple[str, int | None]

# These headers indicate a proxy, in which case the TCP peer is not the caller.
_FORWARDING_HEADER = re.compile(
    rb"(x-forwarded|x-original-forwarded|x-envoy-).*|forwarded|forwarded-for|via|cdn-loop"
    rb"|x-real-ip|cf-connecting-ip|(x-|true-|x-cluster-|fastly-|fly-)?client-ip"
)

# From sock_diag(7). Without NLM_F_DUMP, the kernel finds one socket in its hash table.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES, _TCP_LISTEN, _NO_COOKIE = 0xFFFFFFFF, 10, b"\xff" * 8
# nlmsghdr, then inet_diag_req_v2.
_DIAG_REQUEST = struct.Struct("=IHH8x BBxxI HH16s16s4x8s")
# nlmsghdr, then the state, uid and inode of inet_diag_msg.
_DIAG_RESPONSE = struct.Struct("=4xH10x xB62xII")
# Sentinel uid for a socket that no process has open.
_CLOSED_SOCKET_UID = -1


@dataclass
class Peer:
    """The addresses of one connection. `client` is None on a Unix socket, or after a reset."""

    client: SocketAddress | None
    server: SocketAddress | None

    @cached_property
    def client_ip(self) -> IpAddress | None:
        return parse_ip_address(self.client[0]) if self.client else None

    @cached_property
    def is_loopback(self) -> bool:
        return self.client_ip is not None and self.client_ip.is_loopback

    def check_trusted(self, header_names: Iterable[bytes], hint: str) -> None:
        """Raises `UnauthenticatedError` for a forwarded request, or another user of this host."""
        if name := _find_forwarding_header(tuple(header_names)):
            raise UnauthenticatedError(
                "A request that a proxy forwarded needs an API key, and this one has the header"
                f" {name.decode('latin-1')[:64]!r}. {hint}"
            )
        if self._rejection_cause:
            raise UnauthenticatedError(
                "Only the OS user who started this server may call it from this host without an"
                f" API key, and {self._rejection_cause}. {hint}"
            )

    @cached_property
    def _rejection_cause(self) -> str:
        """Empty for this user, for another host, and on an OS that does not identify peers."""
        if self.client is None:
            return "this connection's user cannot be determined"
        client_ip, client_port = self.client_ip, self.client[1]
        server_host, server_port = self.server or ("", None)
        server_ip = parse_ip_address(server_host)
        # An in-process ASGI test client has no socket, and so no server address.
        if not (client_ip and client_port and server_ip and server_port):
            return ""
        if sys.platform != "linux":
            return ""
        if server_ip.is_unspecified:
            server_ip = client_ip
        try:
            uid = find_socket_uid(client_ip, client_port, server_ip, server_port)
        except OSError as error:
            return f"the lookup of this connection's user failed (sock_diag: {error.strerror})"
        if uid == os.geteuid():
            return ""
        if uid is None and not (client_ip.is_loopback or client_ip == server_ip):
            return ""
        if uid is None or uid == _CLOSED_SOCKET_UID:
            return "this connection's user cannot be determined"
        return f"this connection belongs to uid {uid}"


@lru_cache(maxsize=32)
def _find_forwarding_header(names: tuple[bytes, ...]) -> bytes | None:
    return next(filter(_FORWARDING_HEADER.fullmatch, names), None)


@lru_cache(maxsize=256)
def parse_ip_address(host: str) -> IpAddress | None:
    """Unmaps IPv4 addresses, which a dual-stack socket reports in IPv6 form."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def find_socket_uid(
    local_ip: IpAddress, local_port: int, remote_ip: IpAddress, remote_port: int
) -> int | None:
    """Returns the uid that owns a connected TCP socket on Linux, or None if none matches."""
    request = _DIAG_REQUEST.pack(
        *(_DIAG_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        socket.AF_INET if local_ip.version == 4 else socket.AF_INET6,
        *(socket.IPPROTO_TCP, _ALL_STATES, socket.htons(local_port), socket.htons(remote_port)),
        *(local_ip.packed, remote_ip.packed, _NO_COOKIE),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
        # The kernel queues its response before `send` returns.
        netlink.send(request)
        response = netlink.recv(4096, socket.MSG_DONTWAIT)
    message_type, state, uid, inode = _DIAG_RESPONSE.unpack_from(response)
    # With no matching connection, the kernel returns a listener on `local_port`, or ENOENT.
    if message_type != _SOCK_DIAG_BY_FAMILY or state == _TCP_LISTEN:
        return None
    # A closed socket has no inode, and in TIME_WAIT it reports uid 0 regardless of its owner.
    return int(uid) if inode else _CLOSED_SOCKET_UID
