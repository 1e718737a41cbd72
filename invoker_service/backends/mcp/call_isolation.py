"""Runs one call at a time of the tools whose input requests do not identify their call."""

import asyncio
import contextlib
from collections.abc import Collection, Container

from invoker_service.backends.mcp.input_channel import InputChannel, is_one_caller

# A tool that has requested input may not do so again, so the wait is bounded: in seconds, and as a
# fraction of the time until the call's deadline.
_MAX_WAIT_SECONDS = 10.0
_MAX_DEADLINE_FRACTION = 1 / 3


class CallIsolation:
    """`channels` is a live view of the session's sent calls."""

    def __init__(self, tools: Container[str], channels: Collection[InputChannel]) -> None:
        self._tools, self._channels = tools, channels
        self._change_event = asyncio.Event()

    def applies_to(self, channel: InputChannel) -> bool:
        return channel.context.call.tool in self._tools

    def has_conflict(self, channel: InputChannel) -> bool:
        """Whether running `channel`'s call now is likely to make an input request ambiguous."""
        if not self.applies_to(channel):
            return False
        others = [each for each in self._channels if each is not channel and self.applies_to(each)]
        is_new_call = channel not in self._channels
        if (
            others
            and is_new_call
            and not is_one_caller(each.context for each in (channel, *others))
        ):
            return True
        return not all(each.is_waiting for each in others)

    async def wait_until_isolated(self, channel: InputChannel) -> None:
        remaining_seconds = (
            channel.context.deadline.get_expiry() - asyncio.get_running_loop().time()
        )
        timeout = min(_MAX_WAIT_SECONDS, remaining_seconds * _MAX_DEADLINE_FRACTION)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.has_conflict(channel):
                    await self._change_event.wait()

    def wake_waiters(self) -> None:
        self._change_event.set()
        self._change_event.clear()
