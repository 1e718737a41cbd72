"""`tu accept`: lets an admin confirm that the mesh may continue after data loss."""

from mesh_core.interfaces.idempotency_lease import is_idempotency_lease
from mesh_core.interfaces.registry import Kind, Ref, Registry
from tooluniverse.cli.app import create_app
from tooluniverse.cli.registry_access import run_admin_action
from tooluniverse.cli.terminal import print_stdout

app = create_app("accept", help="Accept a replaced database or idempotency store.")


@app.command(name="database")
def accept_database() -> None:
    """Make services use the registry's database in its current state, even if empty or older.

    They drop every upstream, tool and API key that it does not contain.
    """
    result = run_admin_action(lambda registry: registry.accept())
    print_stdout(f"Accepted the database at revision {result.revision}.")


@app.command(name="idempotency-store")
def accept_idempotency_store() -> None:
    """Let invokers use another store for idempotency records.

    A call whose idempotency key was used in the last 24 hours can then run a second time.
    """

    async def delete_leases(registry: Registry) -> None:
        leases = await registry.list(Kind.LEASE)
        refs = [Ref(r.kind, r.name) for r in leases if is_idempotency_lease(r.kind, r.name)]
        await registry.apply(deletes=refs)

    run_admin_action(delete_leases)
    print_stdout("Accepted. The mesh will use the next idempotency store that is registered.")
