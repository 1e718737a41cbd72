"""Resolves the address and credentials that commands use to connect to a running mesh."""

from dataclasses import astuple, dataclass, field
from typing import Literal

from mesh_core.auth.bootstrap_keys import ADMIN_KEY
from mesh_core.rpc.tls import TlsConfig
from mesh_core.runtime.network import is_loopback
from mesh_core.settings import Setting
lazy from tooluniverse.runtime.node_info import find_running_node

# The command's operation: list or call tools, read the status, or change the config.
type Purpose = Literal["call", "status", "admin"]


@dataclass(frozen=True, slots=True)
class MeshTarget:
    # Empty if this process runs the tools, or opens the data directory's database itself.
    address: str = ""
    token: str = field(default="", repr=False)
    tls: TlsConfig | None = None


def resolve_mesh(address: str, purpose: Purpose) -> MeshTarget:
    """Returns the target for `address`, the value of a flag or environment variable, or empty.

    The data directory's `tu up` is the default if it has the call statistics or the database that
    the command needs. Its admin key and TLS settings apply where the environment sets none.
    """
    if not address and purpose == "call":
        return MeshTarget()
    node = find_running_node()
    if not address and node and (purpose == "status" or node.has_own_database):
        address = node.address
    if not address:
        return MeshTarget()
    token, tls = "" if purpose == "admin" else Setting.API_TOKEN.read(), TlsConfig.from_env()
    if node and node.has_address(address):
        return MeshTarget(node.address, token or ADMIN_KEY.read_token(), _merge_tls(tls, node.tls))
    if purpose != "call" and not token:
        # The data directory's admin key is for the local mesh. Never send it to a remote one.
        hosts = [entry.strip().rpartition(":")[0].strip("[]") for entry in address.split(",")]
        token = ADMIN_KEY.read_token() if all(map(is_loopback, hosts)) else ADMIN_KEY.read_env_var()
    return MeshTarget(address, token, tls)


def _merge_tls(overrides: TlsConfig | None, node_tls: TlsConfig | None) -> TlsConfig | None:
    if not (overrides and node_tls):
        return node_tls
    pairs = zip(astuple(overrides), astuple(node_tls), strict=True)
    return TlsConfig(*(override or default for override, default in pairs))
