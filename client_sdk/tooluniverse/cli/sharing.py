"""`tu computers`, `tu publish` and `tu unpublish`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from mesh_core.auth.bootstrap_keys import read_service_token
from mesh_core.errors import ConfigError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.interfaces.registry import ChangeSet, Registry
from mesh_core.model.principal import LOCAL
from mesh_core.settings import Setting
from mesh_core.sharing.index import SharingIndex
from mesh_core.sharing.platform import normalize_service_url
from mesh_core.sharing.publication import Publication, build_discover_url
from tooluniverse.cli.arguments import parse_arguments
from tooluniverse.cli.mesh_target import resolve_mesh
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat
from tooluniverse.cli.registry_access import run_admin_action
from tooluniverse.cli.terminal import format_count, print_stderr, print_stdout
lazy from invoker_service import InvokerService
lazy from mesh_core.rpc.invoker_client import InvokerClient
lazy from mesh_core.sharing import publishing

_MANIFEST_TIMEOUT_SECONDS = 15.0


def list_computers(*, output: OutputFormat = TEXT_FORMAT) -> None:
    """List the computers that share tools, with their tools and publications."""
    with output.open_writer() as writer:
        computers = run_admin_action(_read_index).describe_computers()
        if writer.is_json:
            writer.write_json(computers)
            return
        if not computers:
            print_stderr("No computer shares tools yet. Run `tu serve FILE --share` on one.")
        for computer in computers:
            replicas = computer["replicas"]
            state = f"online, {format_count(replicas, 'replica')}" if replicas else "offline"
            writer.write_line(f"{computer['name']} ({state}; key {computer['owner']})")
            rows = {tool["name"]: (tool["mesh_name"], "private", "") for tool in computer["tools"]}
            for entry in computer["published"]:
                access = "suspended" if entry["status"] == "suspended" else "published"
                rows[entry["tool"]] = (entry["mesh_name"], access, entry["id"])
            headings = ("tool", "called as", "access", "uuid")
            writer.write_table(headings, [(tool, *row) for tool, row in rows.items()])


def publish_tool(
    computer: str,
    tool: str,
    /,
    *,
    test: str,
    name: str = "",
    service: str = "",
    output: OutputFormat = TEXT_FORMAT,
) -> None:
    """Call one tool of a shared computer, and publish it if that succeeds.

    Args:
        computer: The computer's name, as `tu computers` shows it.
        tool: The tool to publish.
        test: The arguments of the test call, as a JSON object.
        name: The public name. By default, the tool's name.
        service: The mesh's URL in the printed address. By default, the bridge's public URL.
    """

    async def test_and_publish(registry: Registry) -> tuple[Publication, str]:
        await _wait_for_manifest(registry, computer)
        index = SharingIndex(state := await anext(registry.watch()))
        draft = publishing.build_publication(index, computer, tool, name)
        async with _open_invoker(state) as invoker:
            await publishing.publish_tool(
                draft, arguments, index=index, registry=registry, invoker=invoker, admin=LOCAL
            )
        return draft, build_discover_url(site or index.get_leases(draft.upstream)[0].site, draft)

    with output.open_writer() as writer:
        arguments = parse_arguments([test], {})
        site = service and normalize_service_url(service, allow_http=True)
        publication, url = run_admin_action(test_and_publish)
        if writer.is_json:
            writer.write_json({"id": publication.id, "name": publication.tool_name, "url": url})
        else:
            print_stderr(f"The test passed. Published as {publication.tool_name}.")
            writer.write_line(url)


def unpublish_tool(target: str, tool: str = "", /) -> None:
    """Remove a tool's publication.

    Args:
        target: The tool's UUID, discover URL or published name; or its computer, before TOOL.
        tool: The tool's name, if the target is a computer.
    """

    async def delete_publication(registry: Registry) -> Publication:
        index = await _read_index(registry)
        publications = index.get_publications(index.find_computer(target).name) if tool else {}
        publication = publications.get(tool) or index.find_publication(tool or target)
        await publishing.unpublish_tool(publication, registry)
        return publication

    print_stdout(f"Unpublished {run_admin_action(delete_publication).tool_name}.")


@asynccontextmanager
async def _open_invoker(state: ChangeSet) -> AsyncIterator[Invoker]:
    """Yields a client for TOOLUNIVERSE_MESH, or an in-process invoker that uses the relay."""
    invoker: Invoker
    if mesh := Setting.MESH.read():
        target = resolve_mesh(mesh, "admin")
        invoker = InvokerClient(target.address, target.token, target.tls)
    elif key := read_service_token():
        invoker = InvokerService(service_key=key)
        invoker.apply(state)
    else:
        raise ConfigError("--test requires an invoker. Set TOOLUNIVERSE_MESH to its host:port.")
    try:
        yield invoker
    finally:
        await invoker.close()


async def _wait_for_manifest(registry: Registry, name: str) -> None:
    """Waits for tool discovery, which may be pending for a computer that just connected."""
    index = SharingIndex()
    with suppress(TimeoutError):
        async with asyncio.timeout(_MANIFEST_TIMEOUT_SECONDS):
            async for changes in registry.watch():
                index.apply(changes)
                computer = index.find_computer(name).name
                if index.get_operations(computer) or not index.get_leases(computer):
                    return


async def _read_index(registry: Registry) -> SharingIndex:
    return SharingIndex(await anext(registry.watch()))
