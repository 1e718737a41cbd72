"""Publishing for the CLI and the console: import one operation, test it and store it."""

import time
import uuid

import msgspec

from mesh_core.encoding.jsonio import JsonObject, encode
from mesh_core.errors import ConflictError, MeshError, UnavailableError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.interfaces.registry import Kind, Record, Ref, Registry
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Success
from mesh_core.model.principal import Principal
from mesh_core.sharing.index import SharingIndex
from mesh_core.sharing.publication import Publication, extract_definition, hash_definition


class FailedTestError(MeshError):
    """The live test did not succeed, so nothing was published."""


def build_publication(
    index: SharingIndex, computer_name: str, tool: str, title: str = ""
) -> Publication:
    """Builds an unsaved `Publication`. A republished operation keeps its UUID."""
    computer = index.find_computer(computer_name)
    if not index.get_leases(computer.name):
        message = f"{computer.name!r} is offline, so its tool cannot be tested."
        raise UnavailableError(f"{message} Start sharing it again.")
    operation = index.find_operation(computer, tool)
    existing = index.get_publications(computer.name).get(operation)
    definition = extract_definition(index.get_operations(computer.name)[operation])
    publication = Publication(
        id=existing.id if existing else str(uuid.uuid4()),
        title=title.strip() or (existing.title if existing else operation),
        upstream=computer.name,
        operation=operation,
        source=computer.tool_prefix + operation,
        definition=definition,
        digest=hash_definition(definition),
        published_at=time.time(),
    )
    if not title and _has_name_conflict(index, publication):
        return msgspec.structs.replace(publication, title=f"{computer.name} {operation}")
    return publication


async def publish_tool(
    publication: Publication,
    arguments: JsonObject,
    *,
    index: SharingIndex,
    registry: Registry,
    invoker: Invoker,
    admin: Principal,
) -> Success:
    """Stores `publication` if a call with `arguments` succeeds, and returns that outcome."""
    _check_name_conflict(index, publication)
    outcome = await invoker.invoke(Call(publication.source, arguments, admin, explain=True))
    if isinstance(outcome, Failure):
        raise FailedTestError(f"The test failed, so nothing was published. {outcome.text}")
    if outcome.report and outcome.report.cache in ("hit", "stale"):
        message = "The test was a cache hit, so nothing was published. Test with other arguments."
        raise FailedTestError(message)
    # The index may have changed during the test call.
    _check_name_conflict(index, publication)
    await registry.apply([Record(Kind.PUBLICATION, publication.id, encode(publication))])
    return outcome


async def unpublish_tool(publication: Publication, registry: Registry) -> None:
    await registry.apply(deletes=[Ref(Kind.PUBLICATION, publication.id)])


def _has_name_conflict(index: SharingIndex, publication: Publication) -> bool:
    others = (other for other in index.publications.values() if other.id != publication.id)
    return any(other.tool_name == publication.tool_name for other in others)


def _check_name_conflict(index: SharingIndex, publication: Publication) -> None:
    if _has_name_conflict(index, publication):
        raise ConflictError(f"{publication.tool_name} is already in use. Choose another name.")
