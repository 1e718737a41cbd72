"""The real invoker on a fake clock, in front of scripted endpoints. No real time elapses."""

import asyncio
import functools
import selectors
from collections import Counter
from dataclasses import dataclass
from random import Random

import msgspec

from invoker_service.backends.base import Backend
from invoker_service.service import InvokerService
from mesh_core.encoding import jsonio
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, JsonResult, Reason, Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.upstream import Manifest, UpstreamSpec

OK = Success(JsonResult(b'"ok"'))
UNREACHABLE = Failure(Reason.UNAVAILABLE, "Refused.", Fault.UNREACHABLE, is_connect_error=True)
HTTP_503 = Failure(
    Reason.UNAVAILABLE, "HTTP 503.", Fault.ENDPOINT_FAILED, details={"status_code": 503}
)
HTTP_500 = Failure(Reason.UNAVAILABLE, "HTTP 500.", Fault.TOOL_FAILED)
EXPIRED = Failure(Reason.UNAVAILABLE, "No such session.", Fault.SESSION_EXPIRED)
TOOL_ERROR = Failure(Reason.TOOL_ERROR, "No such gene.", Fault.ANSWERED)

TOOLS = {"read": {"idempotentHint": True}, "other": {"idempotentHint": True}, "write": {}}
TOOLS["peek"] = {"readOnlyHint": True}


def build_http_429(retry_after=None):
    return Failure(Reason.RATE_LIMITED, "HTTP 429.", Fault.THROTTLED, retry_after=retry_after)


def get_time():
    return asyncio.get_running_loop().time()


class _FakeClockSelector(selectors.DefaultSelector):
    time = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task is waiting, and no timer is set"
        self.time += timeout
        return []


class _FakeClockLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_FakeClockSelector())

    def time(self):
        # Advance on each read, like a real clock, so that float rounding cannot stall a timer.
        self._selector.time += 1e-9
        return self._selector.time

    def run_in_executor(self, executor, function, *args):
        future = self.create_future()
        try:
            future.set_result(function(*args))
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)
        return future


def use_fake_clock(test):
    """Runs an async test on a clock that jumps to the next timer."""

    @functools.wraps(test)
    def run_test(*args, **kwargs):
        with asyncio.Runner(loop_factory=_FakeClockLoop) as runner:
            return runner.run(test(*args, **kwargs))

    return run_test


@dataclass
class Request:
    at: float
    endpoint: str
    tool: str
    context: object
    cancelled: bool = False

    @property
    def arguments(self):
        return self.context.arguments


class _ScriptedBackend(Backend):
    def __init__(self, mesh, connection):
        self._mesh, self._endpoint = mesh, connection.address.removeprefix("http://")

    def bind(self, tool):
        async def run_attempt(context):
            mesh = self._mesh
            request = Request(get_time(), self._endpoint, tool.upstream_name, context)
            mesh.requests.append(request)
            mesh.in_flight += 1
            mesh.max_in_flight = max(mesh.max_in_flight, mesh.in_flight)
            try:
                return await mesh.handler(request)
            except asyncio.CancelledError:
                request.cancelled = True
                raise
            finally:
                mesh.in_flight -= 1

        return run_attempt

    async def probe(self, tenant):
        self._mesh.probe_times.append(get_time())
        return await self._mesh.probe(self._endpoint) if self._mesh.probe else None

    async def close(self):
        self._mesh.closed.append(self._endpoint)


class SimulatedMesh:
    """An upstream `u` on `endpoints`, whose requests are all passed to `handler`.

    `probe` receives the endpoint of a health probe, and returns its failure or None.
    """

    def __init__(self, handler, *, endpoints="a", seed=0, probe=None, **spec):
        self.handler, self.probe = handler, probe
        self.requests, self.probe_times, self.closed = [], [], []
        self.in_flight = self.max_in_flight = 0
        self.service = InvokerService(
            backend_factory=lambda connection: _ScriptedBackend(self, connection),
            clock=get_time,
            wall_clock=get_time,
            random=Random(seed),
        )
        self.configure(endpoints=endpoints, **spec)

    def configure(self, name="u", endpoints="a", **spec):
        urls = [f"http://{endpoint}" for endpoint in endpoints]
        spec = msgspec.convert({"name": name, "urls": urls, **spec}, UpstreamSpec)
        self.service.update_overlay(upstreams=[spec])
        tools = [{"name": name, "annotations": hints} for name, hints in TOOLS.items()]
        catalog = self.service.snapshot
        catalog.set_manifest(catalog.upstreams[name], Manifest(spec.source, tools))

    def mark_reached(self, name="u"):
        """Has the effect of a successful discovery."""
        self.service.snapshot.upstreams[name].mark_reached()

    async def call(self, tool="read", *, upstream="u", timeout=None, principal=LOCAL, **options):
        arguments = options.pop("arguments", {})
        deadline = timeout and get_time() + timeout
        call = Call(
            f"{upstream}_{tool}", arguments, principal, deadline=deadline, explain=True, **options
        )
        return await self.service.invoke(call)

    def start(self, *args, **options):
        return asyncio.ensure_future(self.call(*args, **options))

    async def call_concurrently(self, count, *args, **options):
        return await asyncio.gather(*(self.call(*args, **options) for _ in range(count)))

    async def run_load(self, caller_count, calls_per_caller, *args, **options):
        async def run_caller():
            return [await self.call(*args, **options) for _ in range(calls_per_caller)]

        outcome_lists = await asyncio.gather(*(run_caller() for _ in range(caller_count)))
        return [outcome for outcomes in outcome_lists for outcome in outcomes]

    def get_status(self, name="u"):
        return next(u for u in self.service.get_status_snapshot(LOCAL).upstreams if u.name == name)

    def get_traffic_share(self, endpoint):
        return sum(request.endpoint == endpoint for request in self.requests) / len(self.requests)


def script_outcomes(*outcomes, latency=0.0):
    """Returns a handler that returns `outcomes` in order, and then repeats the last."""
    remaining_outcomes = list(outcomes)

    async def handle_request(request):
        outcome = (
            remaining_outcomes.pop(0) if len(remaining_outcomes) > 1 else remaining_outcomes[0]
        )
        await asyncio.sleep(latency)
        return outcome

    return handle_request


async def hang_forever(request=None):
    await asyncio.sleep(1e6)


async def echo_arguments(request):
    await asyncio.sleep(0.01)
    return Success(JsonResult(jsonio.encode(request.arguments)))


def get_outcome_label(outcome):
    return "ok" if isinstance(outcome, Success) else outcome.reason.value


def count_outcomes(outcomes):
    return Counter(map(get_outcome_label, outcomes))
