"""A shared computer's resources, apps and instructions, which no admin has approved."""

from tests.support.bridge_client import RawClient
from tests.support.records import build_upstream_record, get_token
from tests.support.resource_upstream import (
    add_tool,
    build_upstream,
    fetch_instructions,
    list_uris,
    read_text,
)
from tests.support.waiting import wait_until_async


def open_client(mesh, key):
    return RawClient(mesh.http, f"{mesh.url}/mcp", token=get_token(key))


async def test_computer_instructions_are_sent_only_to_api_keys_that_allow_the_computer(mesh):
    async with add_tool(build_upstream("gpu", instructions="Fold first."), "fold") as computer:
        await mesh.share(computer)
        await mesh.publish("fold", {})

        text = await fetch_instructions(open_client(mesh, "colleague"))

        assert "shared computer 'gpu'" in text and "Fold first." in text
        for key in ("admin", "anyone", "customer"):
            assert await fetch_instructions(open_client(mesh, key)) == ""


async def test_computer_does_not_affect_other_uris_or_receive_unresolved_calls(mesh):
    trusted_upstream, computer = (
        build_upstream(name, uris=["ui://page"]) for name in ("trusted", "gpu")
    )
    add_tool(trusted_upstream, "gpu_status", resourceUri="ui://page")
    add_tool(add_tool(computer, "export", resourceUri="ui://page"), "status")
    admin = open_client(mesh, "admin")
    async with trusted_upstream, computer:
        await mesh.apply([build_upstream_record("trusted", urls=[trusted_upstream.url])])
        await wait_until_async(lambda: mesh.invoker.snapshot.upstreams["trusted"].manifest)
        await mesh.share(computer)

        uris = await list_uris(admin)
        assert uris["trusted"] == "ui://page"
        assert (await open_client(mesh, "anyone").call("gpu_status")).value[0] == "trusted"
        assert "not found" in (await admin.call("export")).error["message"]

        assert await read_text(admin, uris["gpu"]) == "gpu ui://page"
        assert (await admin.call("export")).value == ["gpu", "export"]
