"""Generates seeded random calls, and verifies each result."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random

from benchmarks.soak.clients import Caller, CallRequest, CallResult
from benchmarks.soak.deployment import BACKENDS, TIMEOUT_SECONDS
from benchmarks.soak.faults import build_payload

# How long after its deadline a call may finish, to allow for a loaded machine.
_DEADLINE_MARGIN_SECONDS = 3.0
_CACHED_ID_COUNT = 10
# These reasons indicate a bug in the mesh, not an upstream fault.
_UNEXPECTED_REASONS = ("invalid_arguments", "forbidden", "too_large")


class TrafficGenerator:
    def __init__(self, callers: Sequence[Caller], random: Random) -> None:
        self.outcome_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.errors: list[str] = []
        # The IDs of all non-idempotent calls, and of those that succeeded.
        self.write_ids: set[str] = set()
        self.successful_write_ids: set[str] = set()
        self._callers, self._random = callers, random
        self._numbers = itertools.count()

    async def run(self, seconds: float, rate: float) -> None:
        """Sends calls with Poisson arrivals (open loop). Returns when all have finished."""
        start_time = time.monotonic()
        offset = 0.0
        async with asyncio.TaskGroup() as group:
            while (offset := offset + self._random.expovariate(rate)) < seconds:
                await asyncio.sleep(start_time + offset - time.monotonic())
                group.create_task(self._send_random_call(Random(self._random.random())))

    async def wait_for_recovery(self, timeout: float = 60) -> None:
        """Waits until each caller gets a success from each backend, which starts all
        subprocesses."""

        async def poll_backend(caller: Caller, backend: str) -> None:
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                request = CallRequest(
                    f"{BACKENDS[backend]}read", self._build_arguments("read"), TIMEOUT_SECONDS
                )
                if (result := await self._call_and_verify(caller, request)).reason == "ok":
                    return
                await asyncio.sleep(0.3)
            self.errors.append(f"{backend} did not recover within {timeout:g} s: {result}")

        await asyncio.gather(
            *(poll_backend(c, backend) for c in self._callers for backend in BACKENDS)
        )

    async def _send_random_call(self, random: Random) -> None:
        backend = random.choice(list(BACKENDS))
        kind = random.choice(("read", "read", "write", "write", "lookup"))
        arguments = self._build_arguments(kind)
        if kind == "lookup":
            arguments = {"call_id": f"lookup-{random.randrange(_CACHED_ID_COUNT)}"}
        elif kind == "write":
            self.write_ids.add(arguments["call_id"])
        idempotency_key = arguments["call_id"] if kind == "write" and random.random() < 0.3 else ""
        timeout = random.uniform(0.01, 0.3) if random.random() < 0.05 else TIMEOUT_SECONDS + 1
        request = CallRequest(
            BACKENDS[backend] + kind, arguments, timeout, idempotency_key, random.random() < 0.3
        )
        caller = random.choice(self._callers)

        async def send_call(delay: float) -> None:
            await asyncio.sleep(delay)
            # Most calls take a few milliseconds, so most cancellation delays must be as short.
            cancel_delay = 10 ** random.uniform(-3.5, -0.5) if random.random() < 0.2 else None
            try:
                reason = (
                    await asyncio.wait_for(self._call_and_verify(caller, request), cancel_delay)
                ).reason
            except TimeoutError:
                reason = "cancelled"
            self.outcome_counts[backend][reason] += 1

        # With an idempotency key, a caller may resend a non-idempotent call at any time.
        await asyncio.gather(
            *map(send_call, (0, random.random() ** 4) if idempotency_key else (0,))
        )

    async def _call_and_verify(self, caller: Caller, request: CallRequest) -> CallResult:
        call_id = request.arguments["call_id"]
        try:
            async with asyncio.timeout(request.timeout + _DEADLINE_MARGIN_SECONDS):
                result = await caller.call(request)
        except Exception as error:  # noqa: BLE001 - any exception is a mesh failure
            self.errors.append(f"{request.tool} {call_id} raised {error!r:.300}")
            return CallResult("broken")
        if result.reason in _UNEXPECTED_REASONS:
            self.errors.append(f"{request.tool} {call_id} was rejected: {result}")
        elif result.reason == "ok":
            # A REST tool wraps its result in `data`.
            if result.value.get("data", result.value) != {"payload": build_payload(call_id)}:
                self.errors.append(f"{request.tool} {call_id} got {result.value!r:.300}")
            if call_id in self.write_ids:
                self.successful_write_ids.add(call_id)
        return result

    def _build_arguments(self, kind: str) -> dict[str, str]:
        return {"call_id": f"{kind}-{next(self._numbers)}"}
