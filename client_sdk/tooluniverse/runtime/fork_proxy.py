"""Proxies mesh requests from a forked process through a subprocess.

gRPC's threads do not survive a fork, so gRPC hangs in a forked process. That process instead runs
this module as a subprocess, which owns the channel and exits when its parent does.
"""

import asyncio
import itertools
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from subprocess import Popen
from typing import Any

from mesh_core.encoding import jsonio
from mesh_core.errors import MeshError, TooLargeError, UnavailableError
from mesh_core.model.call import Call, Notice
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason
lazy from mesh_core.rpc.invoker_client import InvokerClient
lazy from mesh_core.rpc.tls import TlsConfig

_Listener = Callable[[Notice], None] | None


class ForkedClient:
    """The subset of `InvokerClient` that the SDK uses."""

    def __init__(self, address: str, token: str, tls: TlsConfig | None) -> None:
        self._target = (address, token, tls)
        self._request_ids = itertools.count()
        self._pending: dict[int, tuple[asyncio.Future[Any], _Listener]] = {}
        self._connect_lock = asyncio.Lock()
        self._connection: tuple[asyncio.StreamWriter, asyncio.Task[None]] | None = None
        self.list = partial(self._send_request, "list")
        self.search = partial(self._send_request, "search")
        self.get_status = partial(self._send_request, "get_status")
        self.answer_input = partial(self._send_request, "answer_input")
        self.get_task = partial(self._send_request, "get_task")
        self.list_tasks = partial(self._send_request, "list_tasks")
        self.update_task = partial(self._send_request, "update_task")
        self.cancel_task = partial(self._send_request, "cancel_task")

    async def invoke(self, call: Call) -> Outcome:
        try:
            arguments = jsonio.encode_exact(call.arguments)
        except (TypeError, ValueError, TooLargeError) as error:
            return Failure(Reason.INVALID_ARGUMENTS, f"The arguments are not JSON: {error}.")
        request = replace(call, arguments=arguments, listener=None)
        try:
            outcome: Outcome = await self._send_request("invoke", request, listener=call.listener)
        except MeshError as error:
            return Failure(Reason.OUTCOME_UNKNOWN, str(error), Fault.ENDPOINT_FAILED)
        return outcome

    async def close(self) -> None:
        if self._connection:
            writer, read_task = self._connection
            writer.close()
            await read_task

    async def _send_request(
        self, method: str, *args: Any, listener: _Listener = None, **options: Any
    ) -> Any:
        writer = await self._get_writer()
        request_id, future = next(self._request_ids), asyncio.get_running_loop().create_future()
        self._pending[request_id] = future, listener
        _send_message(writer, (request_id, (method, args, options, listener is not None)))
        try:
            return await future
        except asyncio.CancelledError:
            _send_message(writer, (request_id, None))
            raise
        finally:
            del self._pending[request_id]

    async def _get_writer(self) -> asyncio.StreamWriter:
        async with self._connect_lock:
            if self._connection is None:
                parent_socket, proxy_socket = socket.socketpair()
                with proxy_socket:
                    command = [sys.executable, "-P", "-m", __name__]
                    process = Popen(command, stdin=proxy_socket.fileno(), start_new_session=True)
                reader, writer = await asyncio.open_connection(sock=parent_socket)
                _send_message(writer, self._target)
                read_task = asyncio.create_task(self._read_responses(reader, process))
                self._connection = writer, read_task
            return self._connection[0]

    async def _read_responses(self, reader: asyncio.StreamReader, process: Popen[bytes]) -> None:
        while message := await _receive_message(reader):
            request_id, value = message
            future, listener = self._pending.get(request_id, (None, None))
            if future is None or future.done():
                continue
            if isinstance(value, Notice) and listener:
                listener(value)
            elif isinstance(value, MeshError):
                future.set_exception(value)
            else:
                future.set_result(value)
        self._connection = None
        for future, _ in self._pending.values():
            if not future.done():
                reason = "The proxy subprocess for the mesh exited before it responded."
                future.set_exception(UnavailableError(reason))
        await asyncio.to_thread(process.wait)


def _send_message(writer: asyncio.StreamWriter, message: object) -> None:
    """Pickle is safe here: both peers run this module, on a private socket pair."""
    if not writer.is_closing():
        data = pickle.dumps(message)
        writer.write(len(data).to_bytes(8) + data)


async def _receive_message(reader: asyncio.StreamReader) -> Any:
    """Returns the next message, or None if the peer has disconnected."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        size = int.from_bytes(await reader.readexactly(8))
        return pickle.loads(await reader.readexactly(size))
    return None


async def _serve_requests() -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=0))
    client = InvokerClient(*await _receive_message(reader))
    tasks_by_id: dict[int, asyncio.Task[None]] = {}

    async def handle_request(request_id: int, request: tuple[str, Any, Any, bool]) -> None:
        method, args, options, has_listener = request
        if has_listener:
            args[0].listener = lambda notice: _send_message(writer, (request_id, notice))
        try:
            _send_message(writer, (request_id, await getattr(client, method)(*args, **options)))
        except MeshError as error:
            _send_message(writer, (request_id, error))
        finally:
            del tasks_by_id[request_id]

    async with asyncio.TaskGroup() as tasks:
        while message := await _receive_message(reader):
            request_id, request = message
            if request:
                tasks_by_id[request_id] = tasks.create_task(handle_request(request_id, request))
            elif request_id in tasks_by_id:
                tasks_by_id[request_id].cancel()
        for task in tasks_by_id.values():
            task.cancel()
    await client.close()


if __name__ == "__main__":
    asyncio.run(_serve_requests())
