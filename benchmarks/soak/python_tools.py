"""The soak test's Python tools. They run in the process under test, so one can inspect it."""

import asyncio
import gc
import os
import sys
import time

from benchmarks.soak.faults import FaultInjector, FaultKind, build_payload
from invoker_service.state import claim_journal
from tooluniverse import remote_tool

# At its default size, this bounded store would grow for the whole run and mask a leak.
claim_journal.MAX_ENTRIES = 100

_injector = FaultInjector(os.environ["SOAK_NAME"])


def _get_delay(fault: FaultKind) -> float:
    # A thread cannot be cancelled, so a hang is simulated by sleeping past the timeout.
    return {FaultKind.SLOW: _injector.choose_delay(), FaultKind.HANG: 2.5}.get(fault, 0)


def _build_result(fault: FaultKind, call_id: str) -> dict[str, str]:
    if fault is FaultKind.ERROR:
        raise RuntimeError("Injected tool error.")
    if fault not in (FaultKind.NONE, FaultKind.SLOW, FaultKind.HANG):
        raise ConnectionError("Injected database connection error.")
    return {"payload": build_payload(call_id)}


@remote_tool(idempotent=True, timeout=2, attempt_timeout=0.8, hedge=True)
async def python_read(call_id: str) -> dict[str, str]:
    """Runs on the event loop."""
    fault = _injector.choose_fault(call_id)
    await asyncio.sleep(_get_delay(fault))
    return _build_result(fault, call_id)


@remote_tool(timeout=2)
def python_write(call_id: str) -> dict[str, str]:
    """Runs in a worker thread."""
    fault = _injector.choose_fault(call_id)
    time.sleep(_get_delay(fault))
    return _build_result(fault, call_id)


@remote_tool(idempotent=True, timeout=2, cache={"ttl": 2, "stale_if_error": 5})
def python_lookup(call_id: str) -> dict[str, str]:
    """Runs in a worker thread, unless the result is cached."""
    return python_write(call_id)


@remote_tool
async def get_runtime_stats() -> dict[str, int]:
    """Returns this process's counts of asyncio tasks and allocated memory blocks."""
    gc.collect()
    return {"tasks": len(asyncio.all_tasks()), "blocks": sys.getallocatedblocks()}
