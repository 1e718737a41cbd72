"""A call that waits for its caller's input holds nothing, and only its caller can continue it."""

import asyncio

import pytest

from invoker_service.policies.input_rounds import MAX_INPUT_ROUNDS
from invoker_service.suspension import Continuation, suspend_request
from mesh_core.encoding import jsonio
from mesh_core.errors import NotFoundError
from mesh_core.limits import MAX_QUEUED_CALLS
from mesh_core.model.input_requests import CallerInput, InputRequired, is_unknown_state
from mesh_core.model.outcome import JsonResult, Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.status import LATENCY_BOUNDS
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_500,
    UNREACHABLE,
    SimulatedMesh,
    get_outcome_label,
    get_time,
    hang_forever,
    use_fake_clock,
)

CAPABLE = CallerInput({"elicitation": {}})
QUESTION = {"method": "elicitation/create", "params": {"message": "Delete?"}}
ACCEPT = {"action": "accept"}


class AskingMesh(SimulatedMesh):
    """Each call asks for `keys` in `round_count` rounds, and returns the last responses."""

    def __init__(self, keys=("q",), round_count=1, **spec):
        super().__init__(self._handle_request, **spec)
        self.keys, self.round_count = keys, round_count
        self.abandoned_count, self.withdrawal = 0, None

    async def _handle_request(self, request):
        await asyncio.sleep(0.1)
        previous = request.context.continuation
        if previous and previous.state == self.round_count:
            return Success(JsonResult(jsonio.encode(previous.responses)))
        request.context.stats.requested_input = True
        continuation = Continuation(
            f"http://{request.endpoint}",
            state=previous.state + 1 if previous else 1,
            withdrawal=self.withdrawal,
            abandon=self._record_abandonment,
        )
        return suspend_request(dict.fromkeys(self.keys, QUESTION), continuation)

    def _record_abandonment(self):
        self.abandoned_count += 1

    def ask(self, tool="write", **options):
        return self.call(tool, input=CAPABLE, **options)

    def answer(self, pending, responses=None, tool="write", **options):
        responses = dict.fromkeys(pending.requests, ACCEPT) if responses is None else responses
        caller_input = CallerInput(CAPABLE.capabilities, pending.state, responses)
        return self.call(tool, input=caller_input, **options)


@pytest.mark.parametrize("key", ["", "k"])
@use_fake_clock
async def test_wait_counts_against_no_timeout(key):
    mesh = AskingMesh(round_count=2, policy={"timeout": 1, "attempt_timeout": 0.5})

    outcome = await mesh.ask(timeout=0.9, idempotency_key=key)
    for _ in range(2):
        assert outcome.requests == {"q": QUESTION}
        await asyncio.sleep(500)
        outcome = await mesh.answer(outcome, idempotency_key=key)

    assert jsonio.decode(outcome.result.json) == {"q": ACCEPT}
    status = mesh.get_status()
    assert status.latency_counts[LATENCY_BOUNDS.index(0.5)] == 1
    assert status.endpoints[0].latency == pytest.approx(0.1)


@use_fake_clock
async def test_timeout_continues_after_the_response():
    mesh = AskingMesh(policy={"timeout": 5})
    pending = await mesh.ask()
    await asyncio.sleep(100)
    mesh.handler, started_at = hang_forever, get_time()

    assert get_outcome_label(await mesh.answer(pending)) == "deadline_exceeded"
    assert get_time() - started_at == pytest.approx(4.9)


@use_fake_clock
async def test_wait_holds_no_permit_and_the_continuation_needs_one():
    mesh = AskingMesh(policy={"max_concurrency": 1})

    pending_calls = await asyncio.gather(*(mesh.ask() for _ in range(5)))
    outcomes = await asyncio.gather(*map(mesh.answer, pending_calls))

    assert [type(outcome) for outcome in outcomes] == [Success] * 5
    assert mesh.max_in_flight == 1


@use_fake_clock
async def test_every_round_uses_the_first_endpoint_and_is_not_hedged():
    mesh = AskingMesh(round_count=20, endpoints="abc", policy={"hedge": 0.5})

    outcome = await mesh.ask("read")
    while isinstance(outcome, InputRequired):
        await asyncio.sleep(10)
        outcome = await mesh.answer(outcome, tool="read")

    assert (len(mesh.requests), len({request.endpoint for request in mesh.requests})) == (21, 1)


@use_fake_clock
async def test_unanswered_request_expires_and_does_not_affect_health():
    mesh = AskingMesh(policy={"input_timeout": 5})
    pending_calls = [await mesh.ask() for _ in range(30)]
    await asyncio.sleep(6)

    assert (mesh.abandoned_count, mesh.get_status().health) == (30, "up")
    assert "`input_timeout` (5 s)" in (await mesh.answer(pending_calls[0])).message
    await asyncio.sleep(100)
    assert is_unknown_state(await mesh.answer(pending_calls[1]))


@use_fake_clock
async def test_missing_responses_are_requested_again():
    mesh = AskingMesh(keys="ab")

    pending = await mesh.answer(await mesh.ask(), {"a": ACCEPT, "unknown": ACCEPT})
    assert list(pending.requests) == ["b"]

    assert jsonio.decode((await mesh.answer(pending)).result.json) == {"a": ACCEPT, "b": ACCEPT}


@use_fake_clock
async def test_state_is_valid_once_and_only_for_its_principal_tool_and_arguments():
    mesh = AskingMesh(round_count=2)
    pending = await mesh.ask(arguments={"path": "a"})

    other_caller = build_caller("other")
    assert is_unknown_state(
        await mesh.answer(pending, arguments={"path": "a"}, principal=other_caller)
    )
    with pytest.raises(NotFoundError):
        await mesh.service.answer_input(pending.state, {"q": ACCEPT}, other_caller)
    assert is_unknown_state(await mesh.answer(pending, arguments={"path": "b"}))
    assert is_unknown_state(await mesh.answer(pending, tool="read", arguments={"path": "a"}))
    assert isinstance(await mesh.answer(pending, arguments=b'{ "path":"a" }'), InputRequired)
    assert is_unknown_state(await mesh.answer(pending, arguments={"path": "a"}))


@pytest.mark.parametrize("is_answered_first", [False, True])
@use_fake_clock
async def test_another_request_can_deliver_the_response(is_answered_first):
    mesh = AskingMesh()
    pending = await mesh.ask()

    async def answer_after(seconds):
        await asyncio.sleep(seconds)
        await mesh.service.answer_input(pending.state, {"q": ACCEPT}, LOCAL)

    answer_task = asyncio.create_task(answer_after(0 if is_answered_first else 50))
    await asyncio.sleep(10)
    outcome = await mesh.call("write", input=CallerInput(CAPABLE.capabilities, pending.state))
    await answer_task

    assert jsonio.decode(outcome.result.json) == {"q": ACCEPT}


@use_fake_clock
async def test_cancelling_the_waiting_request_abandons_the_call():
    mesh = AskingMesh()
    pending = await mesh.ask()
    waiter = mesh.start("write", input=CallerInput(CAPABLE.capabilities, pending.state))
    await asyncio.sleep(1)

    waiter.cancel()
    await asyncio.sleep(1)

    assert mesh.abandoned_count == 1
    assert is_unknown_state(await mesh.answer(pending))


@use_fake_clock
async def test_call_continues_when_the_upstream_withdraws_its_request():
    mesh = AskingMesh(policy={"timeout": 1})
    mesh.withdrawal = asyncio.get_running_loop().create_future()
    pending = await mesh.ask()

    await asyncio.sleep(30)
    mesh.withdrawal.set_result(None)
    await asyncio.sleep(30)

    assert (await mesh.answer(pending)).result.json == b"{}"


@use_fake_clock
async def test_calls_that_ask_are_neither_merged_nor_cached():
    mesh = AskingMesh(shared=True, policy={"cache": True})
    callers = [build_caller(name) for name in ("a", "b", "c")]

    for _ in range(2):
        pending_calls = await asyncio.gather(*(mesh.ask("read", principal=c) for c in callers))
        for caller, pending in zip(callers, pending_calls, strict=True):
            responses = {"q": {"name": caller.name}}
            outcome = await mesh.answer(pending, responses, "read", principal=caller)
            assert jsonio.decode(outcome.result.json) == responses

    assert len(mesh.requests) == 12


@use_fake_clock
async def test_repeat_with_an_idempotency_key_gets_the_open_request_and_then_the_result():
    mesh = AskingMesh()
    first = await mesh.ask(idempotency_key="k")

    second = await mesh.ask(idempotency_key="k")
    result = (await mesh.answer(second, idempotency_key="k")).result

    assert (await mesh.answer(first, idempotency_key="k")).result == result
    assert (await mesh.answer(second, idempotency_key="k")).result == result
    assert len(mesh.requests) == 2


@use_fake_clock
async def test_continuation_that_cannot_be_sent_has_an_unknown_outcome():
    mesh = AskingMesh()
    pending = await mesh.ask()
    mesh.handler = lambda _: asyncio.sleep(0, UNREACHABLE)

    assert get_outcome_label(await mesh.answer(pending)) == "outcome_unknown"


@use_fake_clock
async def test_rounds_and_waiting_calls_are_bounded():
    mesh = AskingMesh(round_count=10**6)
    outcome = await mesh.ask()
    while isinstance(outcome, InputRequired):
        outcome = await mesh.answer(outcome)
    assert f"more than {MAX_INPUT_ROUNDS} times" in outcome.message

    for _ in range(MAX_QUEUED_CALLS):
        assert isinstance(await mesh.ask(), InputRequired)
    assert "already waiting for input" in (await mesh.ask()).message
    assert isinstance(await mesh.ask(principal=build_caller("other")), InputRequired)


@use_fake_clock
async def test_refused_input_requests_do_not_open_the_breaker():
    async def refuse_input(request):
        request.context.stats.requested_input = True
        return HTTP_500

    mesh = SimulatedMesh(refuse_input, policy={"retries": 0, "recovery_timeout": 0})

    assert {get_outcome_label(await mesh.call()) for _ in range(30)} == {"unavailable"}
