"""Tasks in Redis, which can lose writes by a restart, a flush or a failover."""

import asyncio
import itertools
import math
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

from invoker_service.state import redis_task_scripts as scripts
from invoker_service.state.redis_connection import RedisConnection
from invoker_service.state.redis_task_scripts import CHUNK_BYTES
from invoker_service.state.tasks import (
    EpochChangedError,
    TaskChanges,
    TaskLimitError,
    TaskWrite,
)
from mesh_core.errors import UnavailableError

_LIST_BATCH_SIZE = 250
# The connection's timeout includes its queue, so a burst of tasks there would mark Redis as down.
_MAX_CONCURRENT_COMMANDS = 16
_TOTAL_BYTES_INDEX = 5
_MEMORY_MESSAGE = "Redis has too little free memory for tasks. An admin can increase its maxmemory."


class RedisTaskStore:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._prefix = f"{connection.key_prefix}:tasks:"
        self._store_key = f"{self._prefix}store"
        # Polls and lease renewals bypass it.
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_COMMANDS)
        self._upload_id = secrets.token_hex(8)
        # The highest sequence number seen, by epoch. A lower one indicates a rollback.
        self._last_epoch, self._sequences = "", Counter[str]()

    async def write(self, write: TaskWrite, epoch: str) -> bytes:
        async with self._semaphore:
            return await self._write_task(write, epoch)

    async def _write_task(self, write: TaskWrite, epoch: str) -> bytes:
        payload = write.payload or b""
        payload_size = "" if write.payload is None else len(payload)
        upload_key = await self._upload_chunks(write, payload) if len(payload) > CHUNK_BYTES else ""
        _, _, (status, *details) = await self._run_checked_script(
            scripts.WRITE,
            *(epoch, write.task_id, write.principal_id, write.expected, write.record, write.runner),
            *(write.expires_at, payload_size, payload[:CHUNK_BYTES], upload_key),
            *itertools.chain(*write.limits or ()),
        )
        if status == b"epoch":
            raise EpochChangedError
        if status == b"memory":
            raise TaskLimitError(_TOTAL_BYTES_INDEX, _MEMORY_MESSAGE)
        if status == b"limit":
            raise TaskLimitError(details[0])
        return write.record if status == b"written" else cast(bytes, details[0])

    async def _upload_chunks(self, write: TaskWrite, payload: bytes) -> str:
        """Stores all chunks but the first under a temporary key, and returns that key."""
        # A retry replaces the chunks of a failed upload.
        key = f"{self._prefix}upload:{{{write.task_id}}}:{self._upload_id}:{bool(write.expires_at)}"
        for index in range(1, math.ceil(len(payload) / CHUNK_BYTES)):
            chunk = payload[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
            remaining_bytes = len(payload) - index * CHUNK_BYTES
            values = (index, chunk, remaining_bytes)
            if not await self._connection.run_script(scripts.UPLOAD_CHUNK, key, *values):
                raise UnavailableError(_MEMORY_MESSAGE)
        return key

    async def read_record(self, task_id: str) -> bytes:
        async with self._semaphore, self._connection.acquire() as redis:
            return cast(bytes, await redis.hget(f"{self._prefix}task:{task_id}", "record") or b"")

    async def read_payload(self, task_id: str) -> bytes:
        key, chunk_count = f"{self._prefix}payload:{{{task_id}}}", 1
        chunks: list[bytes] = []
        while len(chunks) < chunk_count:
            chunk_count, chunk = await self._run_read_script(scripts.READ_CHUNK, key, len(chunks))
            chunks.append(chunk)
        return b"".join(chunks)

    async def list_records(self, principal_id: str) -> Sequence[bytes]:
        task_ids, records = await self._read_set(f"principal:{principal_id}"), []
        for batch in itertools.batched(task_ids, _LIST_BATCH_SIZE, strict=False):
            records += await self._run_read_script(scripts.READ_RECORDS, self._store_key, *batch)
        return [record for record in records if record]

    async def list_unfinished(self, runner: str) -> Sequence[str]:
        return await self._read_set(f"runner:{runner}")

    async def read_changes(self, since: int | None) -> TaskChanges:
        minimum = "+inf" if since is None else since
        epoch, sequence, (task_ids,) = await self._run_checked_script(scripts.READ_CHANGES, minimum)
        return TaskChanges(epoch, sequence, [task_id.decode() for task_id in task_ids])

    async def renew_lease(self, runner: str, seconds: float) -> None:
        await self._connection.run_script(
            scripts.RENEW_LEASE, self._store_key, runner, seconds * 1000
        )

    async def collect_orphans(self, runner: str, *, is_expiry_trusted: bool) -> Mapping[str, str]:
        values = (runner, int(is_expiry_trusted))
        orphans = await self._connection.run_script(
            scripts.COLLECT_ORPHANS, self._store_key, *values
        )
        return {task_id.decode(): owner.decode() for task_id, owner in orphans}

    async def close(self) -> None: ...

    async def _run_read_script(self, script: str, key: str, *args: object) -> Any:
        async with self._semaphore:
            return await self._connection.run_script(script, key, *args)

    async def _read_set(self, name: str) -> list[str]:
        async with self._semaphore, self._connection.acquire() as redis:
            members = cast(set[bytes], await redis.smembers(self._prefix + name))
        return [member.decode() for member in members]

    async def _run_checked_script(self, script: str, *args: object) -> tuple[str, int, list[Any]]:
        """Runs a script that begins by checking the epoch."""
        check_args = (secrets.token_hex(8), self._last_epoch, self._sequences[self._last_epoch])
        reply = await self._connection.run_script(script, self._store_key, *check_args, *args)
        epoch, sequence = reply[0].decode(), reply[1]
        # Replies on different connections arrive in any order.
        self._last_epoch, self._sequences[epoch] = epoch, max(sequence, self._sequences[epoch])
        return epoch, sequence, reply[2:]
