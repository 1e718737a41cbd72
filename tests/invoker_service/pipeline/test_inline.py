"""Tests the conditions under which a call runs inline, on its caller's thread."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

from invoker_service.backends.base import LocalTool
from invoker_service.backends.python import PythonBackend, ToolImplementation
from invoker_service.pipeline import builder
from invoker_service.service import InvokerService
from invoker_service.stage import Wrapper
from mesh_core.model.call import Call
from mesh_core.model.policy import RateLimit
from mesh_core.model.principal import LOCAL
from tests.support.records import build_caller


class ThreadIdTool(ToolImplementation):
    is_async = False

    def run(self, arguments, call, stream):
        return threading.get_ident()


def build_service(**settings):
    service = InvokerService()
    config = {"name": "t", "type": "ThreadIdTool", "settings": settings}
    service.update_overlay(local=[LocalTool(config, PythonBackend(ThreadIdTool()), blocking=True)])
    return service


def build_call(principal=LOCAL, **options):
    return Call("t", {}, principal, native=True, **options)


@pytest.mark.parametrize(
    "settings", [{}, {"cache": True}, {"cache": {"ttl": 1, "stale_if_error": 1}}, {"retries": 0}]
)
def test_call_that_no_policy_can_delay_runs_on_the_calling_thread(settings):
    outcome = build_service(**settings).invoke_inline(build_call(use_cache=True))
    assert outcome.result.value == threading.get_ident()


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"timeout": 1}, {}),
        ({"attempt_timeout": 1}, {}),
        ({"rate_limit": {"per_second": 1}}, {}),
        ({"max_concurrency": 1}, {}),
        ({"repeatable": True}, {}),
        ({}, {"deadline": 1e12}),
        ({}, {"idempotency_key": "k"}),
        ({}, {"principal": build_caller("agent", quota=RateLimit(1))}),
    ],
)
def test_call_that_a_policy_can_delay_needs_the_event_loop(settings, options):
    assert build_service(**settings).invoke_inline(build_call(**options)) is None


async def test_new_policy_is_neither_skipped_nor_run_inline(monkeypatch):
    delayed_calls = []

    @dataclass
    class Delay(Wrapper):
        async def __call__(self, context):
            await asyncio.sleep(0)
            delayed_calls.append(context.call.tool)
            return await self.inner(context)

    monkeypatch.setattr(builder, "Quota", lambda inner, *_: Delay(inner))
    service = build_service()

    assert service.invoke_inline(build_call()) is None
    assert (await service.invoke(build_call())).result.value != threading.get_ident()
    assert delayed_calls == ["t"]
