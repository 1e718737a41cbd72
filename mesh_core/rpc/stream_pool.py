"""Maintains a call stream to each invoker, and balances calls across them."""

import asyncio
import time
from operator import attrgetter

from mesh_core.errors import UnavailableError
from mesh_core.rpc.call_stream import CallStream
from mesh_core.rpc.replica_set import RETRY_INTERVAL_SECONDS, Replica, ReplicaSet
from mesh_core.rpc.state_locations import StateLocations
from mesh_core.runtime.asyncio_tasks import cancel_tasks

_get_load = attrgetter("load")


class StreamPool:
    def __init__(self, replicas: ReplicaSet) -> None:
        # The tools that invokers last reported as safe to retry.
        self.repeatable_tools: set[str] = set()
        self._replicas = replicas
        self._state_locations = StateLocations()
        self._shared_streams: dict[Replica, CallStream] = {}
        self._all_streams: set[CallStream] = set()
        self._round_robin_index = 0
        self._next_reconnect_at = 0.0

    def select_least_loaded(self) -> CallStream | None:
        """Returns the least loaded open stream, if any. Ties are broken round-robin."""
        if time.monotonic() >= self._next_reconnect_at:
            self._replicas.refresh()
            self._reconnect()
        streams = [stream for stream in self._shared_streams.values() if stream.is_open]
        if len(streams) < 2:
            return streams[0] if streams else None
        index = self._round_robin_index = (self._round_robin_index + 1) % len(streams)
        return min(streams[index:] + streams[:index], key=_get_load)

    async def wait_for_stream(self, affinity_key: str, deadline: float | None) -> CallStream:
        """Returns any open stream, or the first for `affinity_key`. Raises `MeshError`."""

        async def select_stream(replicas: list[Replica]) -> CallStream:
            self._reconnect()
            streams = [self._shared_streams[replica] for replica in replicas]
            while usable_streams := [stream for stream in streams if not stream.is_closed]:
                candidates = usable_streams[:1] if affinity_key else usable_streams
                if open_streams := [stream for stream in candidates if stream.is_open]:
                    return min(open_streams, key=_get_load)
                await asyncio.wait([s.handshake for s in candidates], return_when="FIRST_COMPLETED")
            # A rejected API key is more informative than a connection error, and is permanent.
            error = min((s.error for s in streams), key=lambda e: isinstance(e, UnavailableError))
            raise type(error)(*error.args)

        run_with_retries = self._replicas.run_with_retries
        return await run_with_retries(select_stream, UnavailableError, affinity_key, deadline)

    async def wait_for_invoker(self, invoker_id: str, deadline: float | None) -> CallStream:
        """Returns the stream to that invoker process, or any other if it is gone."""
        fallback = await self.wait_for_stream("", deadline)
        while True:
            streams = self._shared_streams.values()
            if matches := [s for s in streams if s.invoker_id == invoker_id and s.is_open]:
                return matches[0]
            if not (handshakes := [s.handshake for s in streams if not s.handshake.done()]):
                return fallback
            await asyncio.wait(handshakes, return_when="FIRST_COMPLETED")

    def open_stream(self, replica: Replica) -> CallStream:
        """Opens a new stream, which the caller must `drain`."""
        stream = CallStream(replica, self.repeatable_tools, self._state_locations)
        self._all_streams.add(stream)
        stream.task.add_done_callback(lambda _: self._all_streams.discard(stream))
        return stream

    async def flush_cancellations(self) -> None:
        for stream in list(self._all_streams):
            await stream.flush_cancellations()

    async def close(self) -> None:
        tasks = [stream.task for stream in self._all_streams]
        # A task cancelled before its first step would skip its clean-up.
        await asyncio.sleep(0)
        await cancel_tasks(tasks)
        self._shared_streams = {}

    def _reconnect(self) -> None:
        """Opens a stream to each replica. Replaces closed ones once per retry interval."""
        now = time.monotonic()
        is_due = now >= self._next_reconnect_at
        if is_due:
            self._next_reconnect_at = now + RETRY_INTERVAL_SECONDS
        streams = {r: s for r, s in self._shared_streams.items() if not (is_due and s.is_closed)}
        replicas = self._replicas.members
        self._shared_streams = {r: streams.get(r) or self.open_stream(r) for r in replicas}
