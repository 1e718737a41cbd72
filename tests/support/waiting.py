"""Polling helpers, so that tests wait for a condition instead of a fixed time."""

import asyncio
import inspect
import time


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return value


async def wait_until_async(condition, timeout=30):
    """Like `wait_until`, on an event loop. `condition` may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        await asyncio.sleep(0.01)
