"""Resuming a response's event stream with `Last-Event-ID`."""

import json

import pytest
from aiohttp import web

from mesh_core.model.outcome import Reason
from tests.support.upstream import MockUpstream, count


class ResumableServer(MockUpstream):
    """Truncates a call's stream at each of `offsets` in order, and then sends it in full."""

    def __init__(self, offsets, *, should_abort):
        super().__init__(count, protocol="legacy")
        self.offsets, self.should_abort = list(offsets), should_abort
        self.call_count, self.resume_ids = 0, []
        self.resume_statuses = []
        self.intercept = self._serve_stream

    async def _serve_stream(self, http_request):
        if (
            http_request.method == "POST"
            and (request := await http_request.json())["method"] == "tools/call"
        ):
            self.call_count += 1
            result = {"content": [{"type": "text", "text": "whole"}]}
            data = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
            self._events = ["id: 1\ndata:\n\n", f"id: 2\ndata: {data}\n\n"]
            return await self._send_events(http_request, self._events)
        if (last_id := http_request.headers.get("Last-Event-ID")) is None:
            return None
        self.resume_ids.append(last_id)
        if self.resume_statuses:
            return web.Response(status=self.resume_statuses.pop(0))
        return await self._send_events(http_request, self._events[int(last_id) :])

    async def _send_events(self, http_request, events):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http_request)
        is_truncated = bool(self.offsets)
        await response.write(
            "".join(events).encode()[: self.offsets.pop(0) if is_truncated else None]
        )
        if is_truncated and self.should_abort:
            http_request.transport.close()
        return response


@pytest.mark.parametrize("should_abort", [False, True], ids=["ended", "disconnected"])
@pytest.mark.parametrize("offsets", [[13], [19], [40], [-1], [13, 0, 30]], ids=str)
async def test_truncated_stream_is_resumed_from_its_last_complete_event(
    invoker, offsets, should_abort
):
    async with ResumableServer(offsets, should_abort=should_abort) as server:
        await invoker.add_upstream(server.url)

        assert await invoker.call_for_value("count", timeout=20) == "whole"

    assert (server.call_count, server.resume_ids) == (1, ["1"] * len(offsets))


@pytest.mark.parametrize(
    ("statuses", "offsets", "reason"),
    [
        ([503, 409], [13], None),
        ([404], [13], Reason.OUTCOME_UNKNOWN),
        ([503] * 99, [13], Reason.OUTCOME_UNKNOWN),
        ([], [40] * 99, Reason.OUTCOME_UNKNOWN),
    ],
    ids=["recovers", "rejected", "keeps failing", "always truncated"],
)
async def test_resumption_stops_after_repeated_failures(invoker, statuses, offsets, reason):
    async with ResumableServer(offsets, should_abort=False) as server:
        server.resume_statuses = list(statuses)
        await invoker.add_upstream(server.url)

        outcome = await invoker.call("count", timeout=20)

    assert getattr(outcome, "reason", None) == reason
    assert server.call_count == 1
    assert len(server.resume_ids) <= 3


async def test_polling_backs_off_if_the_server_sets_no_retry_interval(invoker):
    async with ResumableServer([13, *[0] * 99], should_abort=False) as server:
        await invoker.add_upstream(server.url)

        outcome = await invoker.call("count", timeout=0.7)

    assert outcome.reason is Reason.DEADLINE_EXCEEDED
    assert len(server.resume_ids) <= 4
