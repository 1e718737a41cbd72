import contextlib
import os
import socket
import struct
import sys

import pytest

from mesh_core.errors import UnauthenticatedError
from mesh_core.runtime.network import open_listener
from mesh_core.runtime.peer_identity import Peer
from tests.support.other_user import OTHER_UID

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux identifies a peer")

# The listener's host, and the host that the client connects to.
ROUTES = [
    ("127.0.0.1", "127.0.0.1"),
    ("127.0.0.1", "::ffff:127.0.0.1"),
    ("127.0.0.2", "127.0.0.2"),
    ("::1", "::1"),
    ("::", "127.0.0.1"),
]


@contextlib.contextmanager
def open_connection(listen_host="127.0.0.1", connect_host="127.0.0.1"):
    """Yields the client's socket, the server's socket and the server's `Peer`."""
    # Unlike `connect`, `bind` picks a port that no other connection uses, so a test can reuse it.
    source_address = ("::" if ":" in connect_host else "0.0.0.0", 0)
    with (
        open_listener(listen_host, 0) as listener,
        socket.create_connection(
            (connect_host, listener.getsockname()[1]), None, source_address
        ) as client,
        listener.accept()[0] as server_socket,
    ):
        yield (
            client,
            server_socket,
            Peer(server_socket.getpeername()[:2], server_socket.getsockname()[:2]),
        )


def get_rejection(peer, header_names=()):
    try:
        peer.check_trusted(header_names, "Hint.")
    except UnauthenticatedError as error:
        return str(error)
    return None


@pytest.mark.parametrize("route", ROUTES)
def test_the_same_os_user_is_trusted_even_after_a_half_close(route):
    with open_connection(*route) as (client, _, peer):
        client.shutdown(socket.SHUT_WR)
        assert get_rejection(peer, [b"host", b"x-request-id"]) is None


@pytest.mark.skipif(os.geteuid() != 0, reason="changing a socket's owner needs root")
@pytest.mark.parametrize("route", ROUTES)
def test_another_os_user_is_rejected_by_uid(route):
    with open_connection(*route) as (client, _, peer):
        os.fchown(client.fileno(), OTHER_UID, -1)
        assert f"uid {OTHER_UID}. Hint." in get_rejection(peer)


@pytest.mark.parametrize("state", ["fin_wait", "time_wait", "reset", "reset_then_listening"])
def test_a_peer_that_has_closed_is_rejected(state):
    with open_connection() as (client, server_socket, peer), contextlib.ExitStack() as stack:
        if state.startswith("reset"):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        if state == "time_wait":
            server_socket.close()
        if state == "reset_then_listening":
            stack.enter_context(open_listener(*peer.client))
        assert "cannot be determined" in get_rejection(peer)


def test_a_connection_is_looked_up_once():
    with open_connection() as (client, _, peer):
        assert get_rejection(peer) is None
        client.close()
        assert get_rejection(peer) is None
        assert get_rejection(Peer(peer.client, peer.server))


def test_a_server_that_reports_its_wildcard_address_still_finds_the_peer():
    with open_connection() as (_, _, peer):
        assert get_rejection(Peer(peer.client, ("0.0.0.0", peer.server[1]))) is None


@pytest.mark.parametrize(
    ("client", "server", "is_trusted"),
    [
        (("10.0.0.7", 40000), ("10.0.0.1", 8080), True),
        (("10.0.0.1", 40000), ("10.0.0.1", 8080), False),
        (None, ("/run/app.sock", None), False),
        (("testclient", 50000), ("testserver", 80), True),
        (("127.0.0.1", 123), ("testserver", None), True),
    ],
    ids=["other host", "own address", "unix socket", "starlette client", "httpx transport"],
)
def test_trust_of_a_peer_without_a_local_tcp_socket(client, server, is_trusted):
    assert (get_rejection(Peer(client, server)) is None) == is_trusted
