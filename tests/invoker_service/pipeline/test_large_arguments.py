"""Large arguments are validated off the event loop."""

import asyncio
import json

from mesh_core.model.outcome import Reason
from tests.support.invoker_client import InvokerHarness
from tests.support.upstream import MockUpstream, count, echo

SCHEMA = {"type": "object", "properties": {"rows": {"type": "array", "items": {"type": "integer"}}}}
# Numbers written as strings take the slow path, coercion.
ARGUMENTS = json.dumps({"rows": ["12"] * 100_000}).encode()


async def test_coercing_large_arguments_blocks_no_other_call_or_deadline():
    invoker = InvokerHarness()
    async with MockUpstream(count) as upstream:
        upstream.add_tool(echo, inputSchema=SCHEMA)
        await invoker.add_upstream(upstream.url)

        large_call = asyncio.create_task(invoker.call("echo", ARGUMENTS), eager_start=True)
        assert invoker.get_status().endpoints[0].in_flight == 0
        expired_outcome = await invoker.call("echo", ARGUMENTS, timeout=0.001)
        await large_call
        await invoker.service.close()

    assert expired_outcome.reason is Reason.DEADLINE_EXCEEDED
    assert [call.arguments for call in upstream.calls] == [{"rows": [12] * 100_000}]
