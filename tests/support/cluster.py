"""Two replicas of each service on real PostgreSQL and Redis, in front of one upstream."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections import Counter

import redis
import yaml

from mesh_core.auth.bootstrap_keys import generate_token
from tests.support.mesh import start_bridge, start_invoker, start_registry
from tests.support.postgres import Postgres
from tests.support.processes import Processes, run_tu
from tests.support.redis import RedisServer
from tests.support.telemetry import Scrape
from tests.support.traffic import call_tool
from tests.support.upstream import MockUpstream, Status, echo, fail
from tests.support.waiting import wait_until


class CountingUpstream(MockUpstream):
    """An upstream that counts executions per `call_id`. `read` is idempotent; `write` is not."""

    def __init__(self, **options):
        super().__init__(echo, fail, **options)
        self.run_counts, self.call_times = Counter(), []
        # Calls with `should_block` block until this event is set.
        self.released = threading.Event()
        self.released.set()
        self.add_tool(self._count_execution, name="read", idempotent=True)
        self.add_tool(self._count_execution, name="write")
        self.add_tool(self._count_execution, name="cached", idempotent=True)
        self.add_tool(self._record_call_time, name="paced")
        self.add_tool(self._fail_first_attempt, name="flaky", idempotent=True)

    async def _count_execution(self, call_id: str, should_block: bool = False):
        self.run_counts[call_id] += 1
        await asyncio.sleep(0.05)
        while should_block and not self.released.is_set():
            await asyncio.sleep(0.02)
        return call_id

    async def _record_call_time(self, call_id: str):
        self.call_times.append(time.monotonic())
        return call_id

    async def _fail_first_attempt(self, call_id: str):
        self.run_counts[call_id] += 1
        if self.run_counts[call_id] == 1:
            raise Status(503)
        return call_id


class ReplicatedCluster(contextlib.ExitStack):
    """Each process has its own data directory, so only the databases are shared."""

    def __init__(self, directory, env=None, redis_password=""):
        super().__init__()
        self.directory, self._env, self._redis_password = directory, env or {}, redis_password
        self.admin_key, self.service_key = generate_token(), generate_token()

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.postgres = self.enter_context(Postgres())
            self.upstream = self.enter_context(CountingUpstream())
            self.processes = self.enter_context(Processes(self.directory))
            self.redis = RedisServer(self.processes)
            self._start_services()
            self._apply_initial_config()
            on_failure.pop_all()
        return self

    @property
    def services(self):
        return [*self.registries, *self.invokers, *self.bridges]

    @property
    def client_env(self):
        return {
            "TOOLUNIVERSE_HOME": str(self.directory / "client"),
            "TOOLUNIVERSE_MESH": ",".join(invoker.address for invoker in self.invokers),
            "TOOLUNIVERSE_REGISTRY": ",".join(registry.address for registry in self.registries),
            "TOOLUNIVERSE_ADMIN_KEY": self.admin_key,
            "TOOLUNIVERSE_API_TOKEN": self.admin_key,
        }

    def run_tu(self, *args):
        """Runs a command as the admin."""
        return run_tu(*args, env=self.client_env)

    def apply(self, **config):
        path = self.directory / "mesh.yaml"
        path.write_text(yaml.safe_dump(config))
        return self.run_tu("apply", path)

    def call(self, tool, arguments, bridge=0, **meta):
        return call_tool(self.bridges[bridge].mcp_url, self.caller_key, tool, arguments, **meta)

    def wait_for_dependency(self, dependency, services, *, up):
        def get_states():
            scrapes = [Scrape.from_port(service.ops_port) for service in services]
            return {s.value for x in scrapes for s in x.select("dependency_up", **labels)}

        labels = {"dependency": dependency}
        wait_until(lambda: get_states() == {up}, timeout=60)

    def wait_for_config(self):
        """Waits until every process has the same config revision, including discovered tools."""

        def has_same_revision():
            scrapes = [Scrape.from_port(service.ops_port) for service in self.services]
            return len({scrape.get_total("config_revision") for scrape in scrapes}) == 1

        wait_until(has_same_revision)

    def _start_services(self):
        def build_options(**env):
            env |= {"TOOLUNIVERSE_MESH_KEY": self.service_key} | self._env
            return {"home": self.directory / secrets.token_hex(4), "env": env, "wait": False}

        self.database = self.postgres.create_database()
        registry = {
            "TOOLUNIVERSE_DATABASE": self.database,
            "TOOLUNIVERSE_ADMIN_KEY": self.admin_key,
        }
        invoker = {"TOOLUNIVERSE_REDIS": self._configure_redis()}
        processes, replicas = self.processes, range(2)
        self.registries = [start_registry(processes, **build_options(**registry)) for _ in replicas]
        self.invokers = [
            start_invoker(processes, self.registries, **build_options(**invoker)) for _ in replicas
        ]
        self.bridges = [
            start_bridge(processes, self.invokers, self.registries, **build_options())
            for _ in replicas
        ]
        # Terminate all together, so that their shutdown delays overlap.
        self.callback(lambda: [service.process.terminate() for service in self.services])
        for service in self.services:
            service.wait_ready()

    def _configure_redis(self):
        if not self._redis_password:
            return self.redis.url
        with redis.Redis.from_url(self.redis.url) as client:
            client.config_set("requirepass", self._redis_password)
        return self.redis.url.replace("//", f"//:{self._redis_password}@")

    def _apply_initial_config(self):
        policies = {"paced": {"rate_limit": {"per_second": 50}}, "cached": {"cache": True}}
        spec = {"name": "ledger", "url": self.upstream.url, "prefix": "", "tools": policies}
        result = self.apply(upstreams=[spec])
        assert result.returncode == 0, result.stderr
        self.caller_key = self.run_tu("key", "create", "agent", "--role", "caller").stdout.strip()
        for invoker in self.invokers:
            wait_until(lambda port=invoker.ops_port: Scrape.from_port(port).get_total("tools"))
        self.wait_for_config()
