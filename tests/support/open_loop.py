"""Starts calls at a fixed rate, regardless of when earlier ones end."""

import asyncio
import math


async def run_open_loop(send_call, rate, seconds, delay=0):
    """Calls `send_call(index)` `rate` times per second, after `delay`. Returns the results."""
    loop, tasks = asyncio.get_running_loop(), []
    started_at = loop.time() + delay
    for index in range(math.ceil(rate * seconds)):
        await asyncio.sleep(started_at + index / rate - loop.time())
        tasks.append(asyncio.ensure_future(send_call(index)))
    return await asyncio.gather(*tasks)
