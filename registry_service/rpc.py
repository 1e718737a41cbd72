"""Serves the registry over gRPC, authorizes each request, and audits writes."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from mesh_core import errors
from mesh_core.auth.authenticator import Authenticator, Credentials, check_role
from mesh_core.auth.bootstrap_keys import ADMIN_KEY
from mesh_core.interfaces.registry import ApplyResult, ChangeSet, Record, Ref
from mesh_core.model.principal import Principal, Role
from mesh_core.rpc import registry_messages as messages
from mesh_core.rpc.chunking import split_into_chunks
from mesh_core.rpc.errors import get_status_code
from mesh_core.rpc.server import Context, RpcServer, begin_stream, get_bearer_token, wrap_rpc_method
from mesh_core.runtime.asyncio_tasks import poll_checks, run_until_first_completes
from mesh_core.telemetry import logs, metrics
from registry_service import audit
from registry_service.permissions import READER_ROLES, authorize_service_write
from registry_service.service import RegistryService
from registry_service.validation import is_valid_name
from toolmesh.v1 import registry_pb2 as pb
from toolmesh.v1.registry_pb2_grpc import add_RegistryServicer_to_server

MAX_PAGE_SIZE = 1000
# A write is buffered in memory until its last chunk arrives.
MAX_WRITE_BYTES = 1024 * 1024 * 1024
# Each running query has a thread.
_MAX_CONCURRENT_QUERIES = 64
# Watchers with a newer config than the database's retry well within this interval.
_WATCHER_TIMESTAMP_TTL_SECONDS = 5.0

_Chunks = AsyncIterator[pb.ApplyRequest]
_count_rpc = wrap_rpc_method(metrics.RPCS.add)


def add_registry(server: RpcServer, registry: RegistryService, auth: Authenticator) -> Counter[str]:
    """`auth` must watch `registry`. Returns a live count of watches by principal id."""
    servicer = _RegistryServicer(server, registry, auth)
    name = pb.DESCRIPTOR.services_by_name["Registry"].full_name
    server.add_service(name, add_RegistryServicer_to_server, servicer)
    metrics.register_revision("registry", lambda: registry.last_revision)
    metrics.register_dependency("registry", "database", lambda: registry.is_healthy)
    return servicer.watch_counts


class _RegistryServicer:
    def __init__(self, server: RpcServer, registry: RegistryService, auth: Authenticator) -> None:
        self._server = server
        self._registry = registry
        self._auth = auth
        self._query_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_QUERIES)
        # The newest config timestamp of a rejected watcher, and its expiry time.
        self._watcher_timestamp, self._watcher_timestamp_expiry = 0, 0.0
        self.watch_counts = Counter[str]()

    @_count_rpc
    async def Apply(self, chunks: _Chunks, context: Context) -> pb.ApplyResponse:
        return await self._handle_write(chunks, context)

    @_count_rpc
    async def Delete(self, request: pb.Ref, context: Context) -> pb.ApplyResponse:
        async def yield_request() -> _Chunks:
            yield pb.ApplyRequest(deletes=[request])

        return await self._handle_write(yield_request(), context)

    @_count_rpc
    async def Accept(self, request: pb.AcceptRequest, context: Context) -> pb.ApplyResponse:
        principal = await self._auth.authenticate(_get_credentials(context), READER_ROLES)
        log_accept = functools.partial(logs.log_audit_event, "accept", principal=principal.name)
        try:
            check_role(principal, [Role.ADMIN])
        except errors.ForbiddenError:
            log_accept(outcome="permission_denied")
            raise
        async with self._query_semaphore:
            result = await self._registry.accept(self._get_watcher_timestamp())
        log_accept(outcome="ok", revision=result.revision)
        return pb.ApplyResponse(revision=result.revision)

    @_count_rpc
    async def Get(self, request: pb.Ref, context: Context) -> pb.Record:
        await self._auth.authenticate(_get_credentials(context), READER_ROLES)
        ref = messages.read_ref(request)
        async with self._query_semaphore:
            record = await self._registry.get(ref.kind, ref.name)
        if record:
            return messages.build_record_message(record)
        raise errors.NotFoundError(f"The {ref.kind} {ref.name[:100]!r} does not exist.")

    @_count_rpc
    async def List(self, query: pb.ListRecordsRequest, context: Context) -> pb.ListRecordsResponse:
        await self._auth.authenticate(_get_credentials(context), READER_ROLES)
        kind, page_token = messages.read_kind(query.kind), query.page_token
        if page_token and not is_valid_name(page_token):
            raise errors.ConfigError("`page_token` must be an earlier page's `next_page_token`.")
        page_size = min(query.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        # The extra row indicates whether another page follows.
        async with self._query_semaphore:
            records = await self._registry.list(kind, after=page_token, limit=page_size + 1)
        page = next(split_into_chunks(records[:page_size], messages.estimate_wire_size))
        return pb.ListRecordsResponse(
            records=map(messages.build_record_message, page),
            next_page_token=page[-1].name if len(page) < len(records) else "",
        )

    @_count_rpc
    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        credentials = _get_credentials(context)
        principal = await self._auth.authenticate(credentials, READER_ROLES)
        recheck = functools.partial(self._auth.reauthenticate, credentials, READER_ROLES)
        timestamp = request.config_timestamp if request.HasField("config_timestamp") else None
        if timestamp == 0 and not request.store_id:
            # A starting service stays unready, so a rollout cannot replace the watchers' config.
            timestamp = self._get_watcher_timestamp()
        watch = self._registry.watch(request.revision, request.store_id, timestamp)
        await begin_stream(context)
        self.watch_counts[principal.id] += 1
        try:
            await run_until_first_completes(
                _send_changes(watch, context),
                poll_checks(self._server.reject_if_draining, recheck),
            )
        except errors.StaleStoreError:
            if request.config_timestamp >= max(1, self._get_watcher_timestamp()):
                self._watcher_timestamp = request.config_timestamp
                self._watcher_timestamp_expiry = time.monotonic() + _WATCHER_TIMESTAMP_TTL_SECONDS
            raise
        finally:
            self.watch_counts[principal.id] -= 1

    def _get_watcher_timestamp(self) -> int:
        return self._watcher_timestamp if time.monotonic() < self._watcher_timestamp_expiry else 0

    async def _handle_write(self, chunks: _Chunks, context: Context) -> pb.ApplyResponse:
        principal_name, puts, deletes = "", list[Record](), list[Ref]()
        try:
            credentials = _get_credentials(context)
            principal = await self._auth.authenticate(credentials)
            principal_name = principal.name
            # Authorize before reading, so that an unauthorized client cannot exhaust memory.
            check_role(principal, READER_ROLES)
            if_revision = await _read_chunks(chunks, puts, deletes)
            # The API key may have been revoked during a slow upload.
            principal = self._auth.reauthenticate(credentials, READER_ROLES)
            # A write continues if its client disconnects, so its audit entry must be shielded too.
            write = self._apply_and_audit(principal, puts, deletes, if_revision)
            result = await asyncio.shield(write)
        except errors.MeshError as error:
            refs = [Ref(record.kind, record.name) for record in puts]
            outcome = get_status_code(error).name.lower()
            entry = audit.build_entry(principal_name, outcome, refs, deletes)
            logs.log_audit_event("apply", **entry)
            raise
        changed_refs = map(messages.build_ref_message, result.changed)
        return pb.ApplyResponse(revision=result.revision, changed=changed_refs)

    async def _apply_and_audit(
        self, principal: Principal, puts: list[Record], deletes: list[Ref], if_revision: int | None
    ) -> ApplyResult:
        authorizer = None if principal.role is Role.ADMIN else authorize_service_write
        apply_write = functools.partial(self._registry.apply, authorizer=authorizer)
        async with self._query_semaphore:
            result = await apply_write(puts, deletes, if_revision=if_revision)
        for entry in audit.build_entries(principal.name, result, puts):
            logs.log_audit_event("apply", **entry)
        return result


async def _send_changes(watch: AsyncIterator[ChangeSet], context: Context) -> None:
    async for changes in watch:
        header: dict[str, Any] = changes.position._asdict() | {"reset": changes.reset}
        for puts, deletes, more in messages.split_changes(changes.puts, changes.deletes):
            await context.write(pb.WatchResponse(**header, puts=puts, deletes=deletes, more=more))
        # Otherwise a full snapshot would stay in memory until the next write.
        del changes


def _get_credentials(context: Context) -> Credentials:
    """Unlike a tool call, a registry request needs an API key even on loopback."""
    if token := get_bearer_token(context):
        return Credentials(token)
    raise errors.UnauthenticatedError(
        f"The registry needs an admin key. Set {ADMIN_KEY.env_var}, or send it as a bearer token."
    )


async def _read_chunks(chunks: _Chunks, puts: list[Record], deletes: list[Ref]) -> int | None:
    """Appends to `puts` and `deletes`, and returns the write's `if_revision`."""
    total_bytes = 0
    async for chunk in chunks:
        total_bytes += chunk.ByteSize()
        if total_bytes > MAX_WRITE_BYTES:
            raise errors.TooLargeError(f"The write exceeds {MAX_WRITE_BYTES >> 30} GiB. Split it.")
        puts += map(messages.read_record, chunk.puts)
        deletes += map(messages.read_ref, chunk.deletes)
        if not chunk.more:
            return chunk.if_revision if chunk.HasField("if_revision") else None
    raise errors.ConfigError("The write ended before its last chunk, so nothing was changed.")
