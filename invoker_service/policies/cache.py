"""Caches results, and serves an expired entry on failure if `stale_if_error` allows it."""

import hashlib
import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import cast

from invoker_service.context import CallContext, CallStats, Clock
from invoker_service.policies.single_flight import SingleFlight
from invoker_service.stage import Wrapper
from invoker_service.state import CacheStore
from invoker_service.state.local_cache import LocalCache
from invoker_service.state.serialization import deserialize_outcome, serialize_outcome
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, NativeResult, Outcome, Success
from mesh_core.model.policy import CachePolicy
from mesh_core.model.result_values import may_report_error, to_plain_value


@dataclass(slots=True)
class Cache(Wrapper):
    tool: str
    # Whether the tool's policy enables caching. Otherwise a call must set `use_cache`.
    is_always_enabled: bool
    policy: CachePolicy
    # Returns the cache key's input: the tool's config and code version, and the arguments.
    build_identity: Callable[[JsonObject], bytes]
    store: CacheStore
    # None lets identical concurrent calls run separately.
    single_flight: SingleFlight | None
    wall_clock: Clock
    # Returns the tool's own `ttl` for one value, if it defines one.
    get_ttl: Callable[[object], float | None] | None = None

    def __call__(self, context: CallContext) -> Awaitable[Outcome]:
        key = self._build_key(context)
        return self._read_or_run(key, context) if key else self.inner(context)

    async def _read_or_run(self, key: str, context: CallContext) -> Outcome:
        if hit := self._decode_entry(await self.store.get(key), context):
            return hit
        run = partial(self._run_and_store, key)
        if self.single_flight:
            # The first call's limits on waiting apply to all that are merged with it.
            flight_key = f"{key}:batch" if context.waits_until_deadline else key
            outcome = await self.single_flight.join(flight_key, context, run, "merged")
            if not (context.stats.cache == "merged" and context.stats.requested_input):
                return outcome
            # The input request was for the caller whose call was sent.
            context.stats.cache, context.stats.requested_input = "miss", False
        return await run(context)

    async def _run_and_store(self, key: str, context: CallContext) -> Outcome:
        outcome = await self.inner(context)
        if not context.stats.requested_input and (entry := self._encode_entry(outcome)):
            await self.store.put(key, *entry)
        return outcome

    def is_synchronous(self, call: Call) -> bool:
        return not (self.is_always_enabled or call.use_cache) or isinstance(self.store, LocalCache)

    def run_inline(self, context: CallContext) -> Outcome:
        if not (key := self._build_key(context)):
            return self.inner.run_inline(context)
        store = cast(LocalCache, self.store)
        with self.single_flight.get_lock(key) if self.single_flight else nullcontext():
            if hit := self._decode_entry(store.read(key), context):
                return hit
            outcome = self.inner.run_inline(context)
            if entry := self._encode_entry(outcome):
                store.write(key, entry[0])
            return outcome

    def _build_key(self, context: CallContext) -> str:
        """Returns an empty string if the call is not cached."""
        if not (self.is_always_enabled or context.call.use_cache):
            return ""
        if context.continuation or (context.call.input and context.call.input.responses):
            return ""
        try:
            identity = self.build_identity(context.arguments)
        except TypeError, ValueError:
            # Python objects that are not JSON-serializable have no cache key.
            return ""
        digest = hashlib.sha256(f"{context.tenant}:{context.call.native}:".encode() + identity)
        return f"{self.tool}::{digest.hexdigest()}"

    def _decode_entry(self, data: bytes | None, context: CallContext) -> Outcome | None:
        """Returns the outcome of a fresh entry, and records the lookup in `context.stats`."""
        stats = context.stats
        stats.cache = "miss"
        if not (entry := data and deserialize_outcome(data, native=context.call.native)):
            return None
        # Release 0.1.0 stored error lists on disk, possibly without a TTL.
        if isinstance(result := entry.outcome.result, NativeResult) and may_report_error(result):
            return None
        stats.age = max(0, self.wall_clock() - entry.at)
        ttl = self.policy.ttl if entry.ttl is None else entry.ttl
        if stats.age < ttl:
            stats.cache = "hit"
            return entry.outcome
        if stats.age < ttl + self.policy.stale_if_error:
            stats.stale_outcome = entry.outcome
        return None

    def _encode_entry(self, outcome: Outcome) -> tuple[bytes, float | None] | None:
        """Returns the entry and its retention in seconds, or None if `outcome` is not cached."""
        if not (isinstance(outcome, Success) and outcome.cacheable):
            return None
        result = outcome.result
        # None from a Python tool usually means that it found no result.
        if (isinstance(result, NativeResult) and result.value is None) or may_report_error(result):
            return None
        ttl = self.get_ttl(to_plain_value(result)) if self.get_ttl else None
        retention = (self.policy.ttl if ttl is None else ttl) + self.policy.stale_if_error
        if retention > 0 and (data := serialize_outcome(outcome, self.wall_clock(), ttl)):
            return data, None if retention == math.inf else retention
        return None


@dataclass(slots=True)
class StaleFallback(Wrapper):
    """Replaces a failure, a timeout included, with the expired entry that `Cache` found."""

    async def __call__(self, context: CallContext) -> Outcome:
        return _apply_fallback(await self.inner(context), context.stats)

    def is_synchronous(self, call: Call) -> bool:
        return True

    def run_inline(self, context: CallContext) -> Outcome:
        return _apply_fallback(self.inner.run_inline(context), context.stats)


def _apply_fallback(outcome: Outcome, stats: CallStats) -> Outcome:
    # An error response from the tool is a valid result, not an outage.
    if stats.stale_outcome and isinstance(outcome, Failure) and outcome.fault is not Fault.ANSWERED:
        stats.cache = "stale"
        return stats.stale_outcome
    return outcome
