"""An invoker in front of MCP upstreams, with call helpers for the backend tests."""

import json
import time

from invoker_service.service import InvokerService
from mesh_core.model.call import Call
from mesh_core.model.outcome import Success
from mesh_core.model.policy import Policy
from mesh_core.model.principal import LOCAL
from mesh_core.model.upstream import UpstreamSpec

NO_RETRIES = Policy(retries=0)


def decode_result(outcome):
    assert isinstance(outcome, Success), outcome
    return json.loads(outcome.result.json)


class InvokerHarness:
    def __init__(self, **options):
        self.service = InvokerService(**options)

    def declare_upstream(self, target, name="up", **fields):
        """`target` is a URL or a command. Tool names have no prefix unless `prefix` is passed."""
        if isinstance(target, str):
            fields = {"urls": (target,), "transport": "sse" if "/sse" in target else None, **fields}
        else:
            fields = {"command": tuple(target), **fields}
        self.service.update_overlay(upstreams=[UpstreamSpec(name, **{"prefix": "", **fields})])

    async def discover(self, target, name="up", **fields):
        """Returns the upstream's discovery error, which is empty on success."""
        self.declare_upstream(target, name, **fields)
        return (await self.service.discover([name]))[name]

    async def add_upstream(self, target, name="up", **fields):
        error = await self.discover(target, name, **fields)
        assert not error, error

    async def call(self, tool, arguments=None, *, principal=LOCAL, timeout=None, **options):
        deadline = timeout and time.monotonic() + timeout
        call = Call(tool, arguments or {}, principal, deadline=deadline, **options)
        return await self.service.invoke(call)

    async def call_for_value(self, tool, arguments=None, **options):
        """Calls `tool`, and returns its first text block, parsed as JSON if possible."""
        text = decode_result(await self.call(tool, arguments, **options))["content"][0]["text"]
        try:
            return json.loads(text)
        except ValueError:
            return text

    @property
    def tools(self):
        return set(self.service.snapshot.tools)

    def get_status(self, name="up"):
        return next(u for u in self.service.get_status_snapshot(LOCAL).upstreams if u.name == name)
