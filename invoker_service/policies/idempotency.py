"""Runs a call at most once per idempotency key, across retries and invokers."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from invoker_service.context import CallContext, Clock
from invoker_service.policies.single_flight import SingleFlight
from invoker_service.stage import Wrapper
from invoker_service.state import IdempotencyRecord, IdempotencyStore, RestoringError
from invoker_service.state.serialization import deserialize_outcome, serialize_outcome
from mesh_core.encoding.jsonio import encode_sorted
from mesh_core.errors import UnavailableError
from mesh_core.limits import MAX_IDEMPOTENCY_KEY_LENGTH
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome, Reason, has_response

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.05
# A fifth of `OWNER_TIMEOUT_SECONDS`, so that a late renewal does not expire the claim.
_RENEWAL_SECONDS = 1.0


def _build_unknown_outcome(cause: str) -> Failure:
    message = f"An earlier call with this idempotency key {cause}."
    next_steps = ("Check its effect, and use a new idempotency key to run it again.",)
    return Failure(Reason.OUTCOME_UNKNOWN, message, next_steps=next_steps)


_INTERRUPTED_FAILURE = _build_unknown_outcome("was interrupted, and may have run")
_NOT_STORED_FAILURE = _build_unknown_outcome("ran, but its result cannot be replayed")
_NOT_REPEATED_FAILURE = Failure(
    Reason.OUTCOME_UNKNOWN,
    "This call may already have run, and its tool is not repeatable, so it was not sent again.",
    next_steps=("Check its effect before calling the tool again.",),
)


def preserve_unknown_outcome(context: CallContext, failure: Failure) -> Failure:
    """For a `may_have_run` call that cannot run: its rejection must not imply that it never ran."""
    if failure.reason is Reason.OUTCOME_UNKNOWN or context.stats.cache == "replayed":
        return failure
    message = f"This call may already have run, and its outcome is unavailable. {failure.message}"
    return Failure(Reason.OUTCOME_UNKNOWN, message, next_steps=_NOT_REPEATED_FAILURE.next_steps)


@dataclass(slots=True)
class Idempotency(Wrapper):
    tool: str
    store: IdempotencyStore
    single_flight: SingleFlight
    wall_clock: Clock

    def is_synchronous(self, call: Call) -> bool:
        return not (call.idempotency_key or call.may_have_run)

    def __call__(self, context: CallContext) -> Awaitable[Outcome]:
        call = context.call
        if call.idempotency_key or (call.may_have_run and not context.repeatable):
            return self._run_once(context)
        return self.inner(context)

    async def _run_once(self, context: CallContext) -> Outcome:
        call = context.call
        if not call.idempotency_key:
            return _NOT_REPEATED_FAILURE
        if len(call.idempotency_key) > MAX_IDEMPOTENCY_KEY_LENGTH:
            message = f"The idempotency key exceeds {MAX_IDEMPOTENCY_KEY_LENGTH} characters."
            return _build_usage_failure(message)
        try:
            key = _compute_digest([call.principal.id, self.tool, call.idempotency_key])
            digest = _compute_digest(context.arguments)
        except (TypeError, ValueError) as error:
            return _build_usage_failure(f"An idempotency key requires JSON arguments, but {error}.")
        run = partial(self._run_or_replay, key, digest)
        return await self.single_flight.join(key + digest, context, run, "replayed")

    async def _run_or_replay(self, key: str, digest: str, context: CallContext) -> Outcome:
        hooks = context.hooks
        owns_key = hooks is not None and hooks.owns_idempotency_key
        can_take_over = context.repeatable or (owns_key and not context.call.may_have_run)
        try:
            while record := await self._claim_key(key, digest):
                if record.arguments != digest:
                    message = "This idempotency key was already used with other arguments."
                    return _build_usage_failure(message)
                if record.outcome is None and not record.is_owner_alive and can_take_over:
                    await self.store.renew(key)  # takes over the claim
                    break
                if record.outcome is not None or not record.is_owner_alive:
                    context.stats.cache = "replayed"
                    return _replay_outcome(record, native=context.call.native)
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        except UnavailableError as error:
            message = f"The idempotency key cannot be recorded, so this call was not sent. {error}"
            return Failure(Reason.UNAVAILABLE, message, next_steps=("Try again later.",))
        if context.call.may_have_run and not context.repeatable:
            # The earlier call's record may have expired, so its absence proves nothing.
            await _await_shielded(_write_or_log(self.store.release(key)))
            return _NOT_REPEATED_FAILURE
        outcome = None
        heartbeat = asyncio.create_task(self._renew_lease(key))
        try:
            if hooks:
                await hooks.on_key_claimed()
            return (outcome := await self.inner(context))
        finally:
            heartbeat.cancel()
            # A task that is handed over, or has yet to poll its upstream's task, keeps its claim.
            is_unpolled = context.continuation and not context.stats.possible_executions
            if not (is_unpolled or (hooks and hooks.is_handed_over)):
                await _await_shielded(self._finalize(key, context, outcome))

    async def _claim_key(self, key: str, digest: str) -> IdempotencyRecord | None:
        while True:
            with suppress(RestoringError):
                return await self._try_claim_key(key, digest)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _try_claim_key(self, key: str, digest: str) -> IdempotencyRecord | None:
        claim_task = asyncio.ensure_future(self.store.claim(key, digest))
        try:
            return await asyncio.shield(claim_task)
        except asyncio.CancelledError:
            # The pending record of an unsent call would be replayed as `outcome_unknown`.
            with suppress(UnavailableError):
                if await claim_task is None:
                    await self.store.release(key)
            raise

    async def _renew_lease(self, key: str) -> None:
        while True:
            await asyncio.sleep(_RENEWAL_SECONDS)
            # The store logs its outage once, and each of its calls would do so every second.
            with suppress(UnavailableError):
                await self.store.renew(key)

    async def _finalize(self, key: str, context: CallContext, outcome: Outcome | None) -> None:
        is_safe_to_run = context.repeatable or not context.stats.possible_executions
        if is_safe_to_run and not has_response(outcome):
            await _write_or_log(self.store.release(key))
            return
        now = self.wall_clock()
        data = serialize_outcome(outcome or _INTERRUPTED_FAILURE, now)
        data = data or serialize_outcome(_NOT_STORED_FAILURE, now)
        await _write_or_log(self.store.finish(key, data))


def _compute_digest(value: object) -> str:
    return hashlib.sha256(encode_sorted(value)).hexdigest()


def _replay_outcome(record: IdempotencyRecord, *, native: bool) -> Outcome:
    if record.outcome is None:
        return _INTERRUPTED_FAILURE
    entry = deserialize_outcome(record.outcome, native=native)
    return entry.outcome if entry else _NOT_STORED_FAILURE


def _build_usage_failure(message: str) -> Failure:
    next_steps = ("Use a unique idempotency key for each call.",)
    return Failure(Reason.INVALID_ARGUMENTS, message, next_steps=next_steps)


async def _await_shielded(write: Awaitable[None]) -> None:
    write_task = asyncio.ensure_future(write)
    try:
        await asyncio.shield(write_task)
    except asyncio.CancelledError:
        await write_task
        raise


async def _write_or_log(write: Awaitable[None]) -> None:
    """Logs a failed `write`. The record stays pending, which safely means `outcome_unknown`."""
    try:
        await write
    except UnavailableError as error:
        log.warning("An idempotency record was not updated. %s", error)
