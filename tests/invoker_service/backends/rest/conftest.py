import pytest

from invoker_service.backends import open_backend
from invoker_service.backends.base import BackendContext
from invoker_service.context import CallContext
from mesh_core.encoding import jsonio
from mesh_core.model.call import Call
from mesh_core.model.outcome import Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.tool import ToolSpec
from mesh_core.model.upstream import UpstreamSpec
from mesh_core.runtime.http_client import HttpPool
from tests.support.recorder import Recorder


@pytest.fixture
def api():
    with Recorder() as recorder:
        yield recorder


@pytest.fixture
async def rest(api):
    """Binds a tool to `api`. Calling the tool returns the decoded result or the `Failure`."""
    pool = HttpPool()
    upstream = UpstreamSpec("api", urls=(api.url,), transport="rest")
    backend = open_backend(BackendContext(upstream, api.url, lambda: pool, lambda: None))

    def bind_tool(
        endpoint="/",
        *,
        properties=None,
        config=None,
        raw=False,
        trace=None,
        repeatable=True,
        **fields,
    ):
        endpoint = api.url + endpoint if endpoint.startswith("/") else endpoint
        config = config or {
            "type": "BaseRESTTool",
            "parameter": {"type": "object", "properties": properties or {}},
            "fields": {"endpoint": endpoint, **fields},
        }
        handler = backend.bind(ToolSpec("tool", config, "api", "tool"))

        async def call_tool(**arguments):
            request = Call("tool", arguments, LOCAL, trace=trace)
            outcome = await handler(CallContext(request, arguments, "", repeatable=repeatable))
            if not isinstance(outcome, Success):
                return outcome
            return outcome.result.json if raw else jsonio.decode(outcome.result.json)

        return call_tool

    yield bind_tool
    await pool.close()


@pytest.fixture
def remote_tool(rest, api):
    return rest(config={"type": "RemoteTool", "remote_info": {"url": api.url}})
