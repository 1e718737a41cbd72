"""A config is untrusted, so it must not be able to send the mesh's own secrets to its URL."""

import pytest

from invoker_service.service import InvokerService
from mesh_core.model.call import Call
from mesh_core.model.principal import LOCAL
from mesh_core.model.upstream import UpstreamSpec
from tests.support.recorder import Recorder

RESERVED_NAMES = [
    "TOOLUNIVERSE_MESH_KEY",
    "TOOLUNIVERSE_ADMIN_KEY",
    "TOOLUNIVERSE_SERVICE_KEY",
    "TU_API_KEY",
    "TOOLUNIVERSE_DATABASE",
    "TOOLUNIVERSE_REDIS",
]


@pytest.mark.parametrize("name", RESERVED_NAMES)
async def test_config_cannot_reference_a_reserved_secret(monkeypatch, name):
    monkeypatch.setenv(name, "marker-0123456789")
    service = InvokerService()
    with Recorder() as server:
        fields_by_tool = {
            "bearer": {"auth_env": name},
            "header": {"headers": {"X-Key": f"env:{name}"}},
            "query": {"params": {"key": f"env:{name}"}},
            "auth_header": {"auth_header": {"env_var": name, "header": "X-Key"}},
            "auth_param": {"auth_param": {"env_var": name, "param": "key"}},
        }
        service.update_overlay(
            tools=[
                {"name": tool, "type": "BaseRESTTool", "fields": {"endpoint": server.url} | fields}
                for tool, fields in fields_by_tool.items()
            ],
            upstreams=[
                UpstreamSpec("a", (server.url,), auth_env=name),
                UpstreamSpec("b", (f"{server.url}?key=${{env:{name}}}",)),
            ],
        )

        errors = [*(await service.discover()).values()]
        errors += [(await service.invoke(Call(tool, {}, LOCAL))).text for tool in fields_by_tool]
        await service.close()

    assert server.requests == []
    assert all(f"{name} is the mesh's own secret" in text for text in errors), errors
