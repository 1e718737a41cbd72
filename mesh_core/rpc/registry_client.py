"""The registry's gRPC client."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from mesh_core.errors import NotFoundError, TooLargeError
from mesh_core.interfaces.registry import ApplyResult, ChangeSet, Kind, Record, Ref
from mesh_core.limits import MAX_MESSAGE_BYTES, TOO_LARGE
from mesh_core.rpc import registry_messages as messages
from mesh_core.rpc.replica_set import TIMEOUT_SECONDS, ReplicaSet, Resolver, resolve_host
from mesh_core.rpc.tls import TlsConfig
from toolmesh.v1 import registry_pb2 as pb
from toolmesh.v1.registry_pb2_grpc import RegistryStub


class RegistryClient:
    """Implements `Registry`. `address` is a comma-separated list of `host:port`.

    A request that fails on one replica is retried on the next. This includes writes, which declare
    the desired state and so are idempotent.
    """

    def __init__(
        self,
        address: str,
        token: str = "",
        tls: TlsConfig | None = None,
        *,
        resolver: Resolver = resolve_host,
    ) -> None:
        self._replicas = ReplicaSet("registry", address, token, tls, resolver)

    async def apply(
        self,
        puts: Sequence[Record] = (),
        deletes: Sequence[Ref] = (),
        *,
        if_revision: int | None = None,
    ) -> ApplyResult:
        for record in puts:
            if len(record.spec) > MAX_MESSAGE_BYTES:
                subject = f"The {record.kind} {record.name[:100]!r}"
                raise TooLargeError(f"{subject} is {TOO_LARGE}. Reduce its size.")
        chunks = [
            pb.ApplyRequest(puts=records, deletes=refs, more=has_more, if_revision=if_revision)
            for records, refs, has_more in messages.split_changes(puts, deletes)
        ]
        timeout = TIMEOUT_SECONDS + len(chunks)
        response = await self._replicas.send_request(
            lambda r: RegistryStub(r.channel).Apply(iter(chunks), timeout, metadata=r.metadata)
        )
        return ApplyResult(response.revision, tuple(map(messages.read_ref, response.changed)))

    async def accept(self) -> ApplyResult:
        request = pb.AcceptRequest()
        response = await self._replicas.call_unary(lambda c: RegistryStub(c).Accept, request)
        return ApplyResult(response.revision)

    async def get(self, kind: Kind, name: str) -> Record | None:
        request = messages.build_ref_message(Ref(kind, name))
        try:
            record = await self._replicas.call_unary(lambda c: RegistryStub(c).Get, request)
        except NotFoundError:
            return None
        return messages.read_record(record)

    async def list(self, kind: Kind) -> Sequence[Record]:
        request = pb.ListRecordsRequest(kind=messages.KIND_NUMBERS[kind])
        records: list[Record] = []
        while True:
            page = await self._replicas.call_unary(lambda c: RegistryStub(c).List, request)
            records += map(messages.read_record, page.records)
            if not page.next_page_token:
                return records
            request.page_token = page.next_page_token

    async def watch(
        self, revision: int = 0, store_id: str = "", config_timestamp: int | None = None
    ) -> AsyncIterator[ChangeSet]:
        request = pb.WatchRequest(
            revision=revision, store_id=store_id, config_timestamp=config_timestamp
        )
        chunks = self._replicas.stream_responses(
            lambda replica: RegistryStub(replica.channel).Watch(request, metadata=replica.metadata)
        )
        puts: list[Record] = []
        deletes: list[Ref] = []
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                puts += map(messages.read_record, chunk.puts)
                deletes += map(messages.read_ref, chunk.deletes)
                if not chunk.more:
                    header = chunk.revision, chunk.store_id, chunk.reset
                    yield ChangeSet(*header, puts, deletes, chunk.config_timestamp)
                    puts, deletes = [], []

    async def close(self) -> None:
        await self._replicas.close()
