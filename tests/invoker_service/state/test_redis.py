import asyncio
import contextlib
import time

import msgspec
import pytest

from invoker_service.state.redis import create_redis_stores
from mesh_core.errors import ConfigError
from mesh_core.model.outcome import Success
from mesh_core.model.policy import Policy, RateLimit
from tests.support.invoker_client import InvokerHarness
from tests.support.redis import RedisServer
from tests.support.upstream import MockUpstream, Status, echo, sleep
from tests.support.waiting import wait_until_async


class InvokerPair(contextlib.AsyncExitStack):
    """Two invokers that share one Redis and one upstream."""

    async def start_invokers(self, redis):
        self.redis = redis
        self.upstream = await self.enter_async_context(MockUpstream(echo, sleep))
        self.a, self.b = (InvokerHarness(stores=create_redis_stores(redis.url)) for _ in range(2))
        for invoker in (self.a, self.b):
            invoker.service.start()
            self.push_async_callback(invoker.service.close)
        return self

    async def set_policy(self, **policy):
        for invoker in (self.a, self.b):
            await invoker.add_upstream(self.upstream.url, policy=msgspec.convert(policy, Policy))


@pytest.fixture
async def pair(processes):
    async with InvokerPair() as pair:
        yield await pair.start_invokers(RedisServer(processes))


async def test_rate_limit_is_shared_across_invokers(pair):
    await pair.set_policy(rate_limit={"per_second": 40})
    start_time = time.monotonic()
    outcomes = await asyncio.gather(*(invoker.call("echo") for invoker in [pair.a, pair.b] * 20))
    assert all(isinstance(outcome, Success) for outcome in outcomes)
    assert time.monotonic() - start_time >= 39 / 40


async def test_retry_after_delay_propagates_to_the_other_invoker(pair):
    @pair.upstream.add_tool
    async def return_rate_limit_error():
        raise Status(429, {"Retry-After": "600"})

    await pair.set_policy(learn_rate_limits=False)
    assert (await pair.a.call("return_rate_limit_error")).reason == "rate_limited"

    async def get_retry_after():
        return getattr(await pair.b.call("echo"), "retry_after", None)

    assert 560 < await wait_until_async(get_retry_after) <= 600


async def test_pause_of_one_tool_propagates_to_the_other_invoker(pair):
    @pair.upstream.add_tool
    async def return_rate_limit_error():
        raise Status(429, {"Retry-After": "600"})

    await pair.set_policy()
    assert (await pair.a.call("return_rate_limit_error")).reason == "rate_limited"
    store = pair.b.service._resources.stores.retry_after_store
    await wait_until_async(lambda: not store.is_empty())

    assert 260 < (await pair.b.call("return_rate_limit_error")).retry_after <= 300
    assert isinstance(await pair.b.call("echo"), Success)
    assert [call.name for call in pair.upstream.calls] == ["return_rate_limit_error", "echo"]


async def test_cache_and_idempotency_records_are_shared_across_invokers(pair):
    await pair.set_policy()
    for invoker in (pair.a, pair.b):
        assert await invoker.call_for_value("echo", {"n": 2**70}, use_cache=True) == {"n": 2**70}
    keyed_calls = [
        invoker.call_for_value("sleep", {"seconds": 0.2}, idempotency_key="k")
        for invoker in (pair.a, pair.b)
    ]
    assert await asyncio.gather(*keyed_calls) == ["slept", "slept"]
    assert [call.name for call in pair.upstream.calls] == ["echo", "sleep"]
    mismatch_outcome = await pair.b.call("sleep", {"seconds": 0}, idempotency_key="k")
    assert mismatch_outcome.reason == "invalid_arguments"


@pytest.mark.parametrize(
    ("fail_method", "recover_method"), [("stop", "start"), ("suspend", "resume")]
)
async def test_redis_outage_rejects_only_calls_with_an_idempotency_key(
    pair, fail_method, recover_method
):
    await pair.set_policy(rate_limit={"per_second": 100}, cache=True)
    getattr(pair.redis, fail_method)()
    for n in range(5):
        assert await pair.a.call_for_value("echo", {"n": n}) == {"n": n}
    rejection = await pair.a.call("echo", idempotency_key="k")
    assert (rejection.reason, len(pair.upstream.calls)) == ("unavailable", 5)
    getattr(pair.redis, recover_method)()

    async def is_accepted():
        return isinstance(await pair.a.call("echo", idempotency_key="k"), Success)

    await wait_until_async(is_accepted)


@pytest.mark.slow
async def test_redis_failure_during_a_call_neither_fails_nor_reruns_it(pair):
    @pair.upstream.add_tool
    async def create_order():
        pair.redis.suspend()
        return "ordered"

    await pair.set_policy(cache=True)
    assert await pair.a.call_for_value("create_order", idempotency_key="k") == "ordered"
    pair.redis.resume()
    await wait_until_async(lambda: pair.b.service.stores.connection.is_up)

    retry_outcome = await pair.b.call("create_order", idempotency_key="k", timeout=30)
    assert (retry_outcome.reason, len(pair.upstream.calls)) == ("outcome_unknown", 1)


async def test_a_command_can_be_cancelled_at_any_step(processes):
    state = create_redis_stores(RedisServer(processes).url)
    for step_count in range(30):
        await state.idempotency.renew("k")
        command = asyncio.create_task(state.idempotency.renew("k"))
        for _ in range(step_count):
            await asyncio.sleep(0)
        was_running = command.cancel()
        await asyncio.wait([command])
        assert command.cancelled() == was_running, step_count
    await state.close()


async def test_cache_evicts_its_oldest_entries_but_no_idempotency_record(pair, monkeypatch):
    monkeypatch.setattr("invoker_service.state.redis.MAX_CACHE_BYTES", 350_000)
    state = pair.a.service.stores
    await state.idempotency.claim("k", "arguments")
    for n in range(10):
        await state.cache.put(str(n), bytes(100_000), None)
    assert [n for n in range(10) if await state.cache.get(str(n))] == [7, 8, 9]
    assert await state.idempotency.claim("k", "arguments") is not None


def test_invalid_url_is_rejected_and_omitted_from_the_error():
    with pytest.raises(ConfigError) as error:
        create_redis_stores("user:hunter2@host")
    assert "hunter2" not in str(error.value)


async def test_limiters_use_the_stores_redis_client(processes):
    redis = RedisServer(processes)
    stores = create_redis_stores(redis.url)

    await stores.cache.get("key")
    for name in ("first", "second"):
        assert await stores.create_limiter(name, RateLimit(1)).try_acquire()

    assert [client["cmd"] for client in redis.execute("CLIENT LIST")].count("evalsha") == 1
    await stores.close()
    await wait_until_async(lambda: len(redis.execute("CLIENT LIST")) == 1)
