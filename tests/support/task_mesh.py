"""In-process invokers that share a task store, with short leases and breakable connections."""

import asyncio
import contextlib
import json
from collections import Counter

from invoker_service.app import start_tasks
from invoker_service.detached.task_drain import TaskDrain
from invoker_service.service import InvokerService
from invoker_service.state.idempotency_guard import IdempotencyGuard
from invoker_service.state.local import create_local_stores
from invoker_service.state.redis import create_redis_stores
from mesh_core.auth.authenticator import Authenticator
from mesh_core.errors import UnavailableError
from mesh_core.interfaces.registry_watcher import RegistryWatcher
from mesh_core.model.call import Call
from mesh_core.model.outcome import Success
from mesh_core.model.task import TaskCreated, TaskMode, TaskState
from mesh_core.runtime.asyncio_tasks import cancel_tasks
from registry_service.service import RegistryService
from tests.support.records import build_key_record, build_upstream_record
from tests.support.upstream import MockUpstream, Result, RpcError, current_request
from tests.support.waiting import wait_until_async

LEASE_SECONDS = 0.6


class LedgerUpstream(MockUpstream):
    """Counts executions by `name`. `read` is idempotent, and `write` is not."""

    def __init__(self, **options):
        super().__init__(sse=True, **options)
        self.run_counts, self.is_released = Counter(), False
        self.add_tool(self._count_execution, name="read", idempotent=True)
        self.add_tool(self._count_execution, name="write")
        self.add_tool(self._count_execution, name="serial")
        self.add_tool(self._return_text, name="large")
        self.add_tool(self._ask_twice, name="ask")
        self.add_tool(self._start_job, name="job")
        self.add_tool(self._start_job, name="repeatable_job", idempotent=True)
        self.job_names = {}
        self.handlers |= {"tasks/get": self._get_job, "tasks/cancel": self._get_job}

    async def _start_job(self, name: str, should_block: bool = False):
        """Creates an upstream task, which works until `is_released`."""
        self.run_counts[name] += 1
        self.job_names[job_id := f"job-{self.run_counts.total()}"] = name
        task = {"taskId": job_id, "status": "working", "pollIntervalMs": 50}
        return Result({"resultType": "task", **task})

    async def _get_job(self, params):
        if (name := self.job_names.get(params["taskId"])) is None:
            raise RpcError(-32602)
        task = {"taskId": params["taskId"], "status": "working", "statusMessage": "Polled"}
        result = {"content": [{"type": "text", "text": name}]}
        return task | {"status": "completed", "result": result} if self.is_released else task

    async def _count_execution(self, name: str, should_block: bool = False):
        self.run_counts[name] += 1
        progress = 0
        while should_block and not self.is_released:
            await current_request().report_progress(progress := progress + 1, message=f"{progress}")
            await asyncio.sleep(0.02)
        return name

    async def _return_text(self, size: int):
        return ("0123456789abcdefg" * (size // 17 + 1))[:size]

    async def _ask_twice(self):
        """Asks for `a` and `b`, and then for `a` again. Returns all answers."""
        params = current_request().params
        answers = json.loads(params.get("requestState", "[]"))
        responses = sorted(params.get("inputResponses", {}).items())
        answers += [response["content"]["text"] for _, response in responses]
        if len(answers) == 3:
            return " ".join(answers)
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        request = {"method": "elicitation/create", "params": {"requestedSchema": schema}}
        requests = dict.fromkeys("a" if answers else "ab", request)
        state = json.dumps(answers)
        return Result(
            {"resultType": "input_required", "inputRequests": requests, "requestState": state}
        )


class StoreConnection:
    """One invoker's connection to a real store."""

    def __init__(self, store):
        self.store, self.is_broken = store, False
        # The next write is committed, and then fails.
        self.loses_next_reply = False
        self.write_count = 0

    def __getattr__(self, name):
        async def call_store(*args, **options):
            if self.is_broken and name != "close":
                raise UnavailableError("The connection is broken.")
            result = await getattr(self.store, name)(*args, **options)
            if name == "write":
                self.write_count += 1
                if self.loses_next_reply:
                    self.loses_next_reply = False
                    raise UnavailableError("The reply was lost.")
            return result

        return call_store


class TaskNode:
    def __init__(self, mesh, stores):
        self._mesh, self._authenticator = mesh, Authenticator()
        self.service, self._is_closed = InvokerService(mesh.registry, stores), False
        open_store = stores.open_task_store

        def open_connection(record_use):
            self.connection = StoreConnection(open_store(record_use))
            return self.connection

        stores.open_task_store = open_connection

    async def start(self):
        service, registry = self.service, self._mesh.registry
        # `install_idempotency_guard` would leave its alert in this process.
        guard = service.stores.idempotency = IdempotencyGuard(service.stores.idempotency, registry)
        self.watcher = RegistryWatcher(
            registry, self._authenticator.apply, service.apply, guard.apply
        )
        self._watch_task = asyncio.create_task(self.watcher.run())
        service.start()
        await self.watcher.ready.wait()
        await guard.start()
        self.runner = await start_tasks(service, guard, self._authenticator, LEASE_SECONDS)
        self.shutdown = TaskDrain(self.runner, can_receive_input=True)
        return self

    async def close(self):
        if not self._is_closed:
            self._is_closed = True
            await cancel_tasks([self._watch_task])
            await self.service.close()

    async def simulate_crash(self):
        self.connection.is_broken = True
        await self.close()

    def get_principal(self, name="ann"):
        return self._authenticator.key_store.get_principal(name)

    async def invoke(self, tool, arguments, caller="ann", mode=TaskMode.ALWAYS, **options):
        call = Call(tool, arguments, self.get_principal(caller), task_mode=mode, **options)
        return await self.service.invoke(call)

    async def submit(self, tool, name=None, *, should_block=False, arguments=None, **options):
        if name:
            arguments = {"name": name, "should_block": should_block}
        outcome = await self.invoke(tool, arguments or {}, **options)
        assert isinstance(outcome, TaskCreated), outcome
        return outcome.task.id

    async def start_blocked(self, tool, name, **options):
        task_id = await self.submit(tool, name, should_block=True, **options)
        await wait_until_async(lambda: self._mesh.upstream.run_counts[name])
        return task_id

    async def get_task(self, task_id, caller="ann", wait=0):
        return await self.service.get_task(task_id, self.get_principal(caller), wait=wait)

    async def wait_for_task(self, task_id, condition, caller="ann"):
        async def get_matching_task():
            with contextlib.suppress(UnavailableError):
                task = await self.get_task(task_id, caller)
                return condition(task) and task

        return await wait_until_async(get_matching_task)

    async def wait_for_result(self, task_id, caller="ann"):
        """Returns the result's text, a failure's reason, or `cancelled`."""
        task = await self.wait_for_task(task_id, lambda task: task.state.is_final, caller)
        return summarize_task(task)


def summarize_task(task):
    if isinstance(task.outcome, Success):
        return json.loads(task.outcome.result.json)["content"][0]["text"]
    return task.outcome.reason if task.outcome else TaskState(task.state)


def build_ledger_spec(upstream, **policy):
    tools = {"serial": {"max_concurrency": 1}}
    return {"urls": [upstream.url], "prefix": "", "tools": tools, "policy": policy}


class TaskMesh(contextlib.AsyncExitStack):
    """Has the callers `ann` and `bob`, and `root`, an admin. Uses SQLite without `redis`."""

    def __init__(self, redis=None):
        super().__init__()
        self.redis, self.registry, self._nodes = redis, RegistryService(None), []

    async def __aenter__(self):
        self.push_async_callback(self.registry.close)
        self.upstream = await self.enter_async_context(LedgerUpstream())
        keys = build_key_record("ann"), build_key_record("bob"), build_key_record("root", "admin")
        await self.apply(*keys)
        await self.set_policy()
        return self

    async def start_node(self):
        stores = create_redis_stores(self.redis.url) if self.redis else create_local_stores()
        self._nodes.append(node := await TaskNode(self, stores).start())
        self.push_async_callback(node.close)
        return node

    async def set_policy(self, **policy):
        spec = build_ledger_spec(self.upstream, **policy)
        await self.apply(build_upstream_record("ledger", **spec))

    async def apply(self, *records):
        revision = (await self.registry.apply(records)).revision
        await wait_until_async(
            lambda: all(n._is_closed or n.watcher.revision >= revision for n in self._nodes)
        )
