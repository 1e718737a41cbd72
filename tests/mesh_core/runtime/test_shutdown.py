import asyncio
import signal

import pytest

from mesh_core.runtime.shutdown import GracefulShutdown
from tests.support.simulation import get_time, use_fake_clock
from tooluniverse.cli.server.flags import DEFAULT_SERVER_FLAGS


class ServerWithOneCall:
    def __init__(self, call_seconds):
        self._call_seconds = call_seconds
        self.drain_started_at = self.aborted_at = None

    async def drain(self):
        self.drain_started_at = get_time()
        await asyncio.sleep(self._call_seconds)

    def abort(self):
        self.aborted_at = get_time()


@use_fake_clock
async def test_by_default_servers_drain_together_and_no_call_is_aborted():
    servers, start_time = [ServerWithOneCall(38), ServerWithOneCall(400)], get_time()

    await GracefulShutdown(5, DEFAULT_SERVER_FLAGS.drain_timeout).drain(servers)

    assert get_time() - start_time == pytest.approx(405, abs=0.1)
    for server in servers:
        assert server.drain_started_at - start_time == pytest.approx(5, abs=0.1)
        assert server.aborted_at is None


@use_fake_clock
async def test_a_signal_that_a_parent_process_also_forwards_aborts_no_call():
    server, shutdown = ServerWithOneCall(38), GracefulShutdown()

    with shutdown.install_missing_handlers():
        shutdown.record_signal(signal.SIGTERM)
        shutdown.record_signal(signal.SIGTERM)
    await shutdown.drain([server])

    assert server.aborted_at is None


@use_fake_clock
async def test_a_server_that_ignores_the_abort_does_not_prevent_the_exit():
    server, start_time = ServerWithOneCall(400), get_time()

    await GracefulShutdown(drain_timeout=10).drain([server])

    assert server.aborted_at - start_time == pytest.approx(10, abs=0.1)
    assert get_time() - server.aborted_at < 5
