"""Lets commands and the SDK discover the `tu up` process that uses their data directory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec
from filelock import FileLock, Timeout

from mesh_core.rpc.tls import TlsConfig
from mesh_core.runtime.data_directory import get_data_directory, write_private_file


class NodeInfo(msgspec.Struct):
    # The gRPC host:port.
    address: str
    tls: TlsConfig | None = None
    # Started with `--database`, so admin commands must not write to the local registry.
    has_own_database: bool = False

    def has_address(self, address: str) -> bool:
        """Connect to `self.address` even so: another process may listen on `localhost`'s IPv6."""
        return self.address in (address, address.replace("localhost:", "127.0.0.1:"))


@contextmanager
def publish_node_info(node_info: NodeInfo) -> Iterator[None]:
    """Writes `node.json`, unless another node already has the data directory's lock."""
    path = get_data_directory() / "node.json"
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=0.5))
            write_private_file(path, msgspec.json.encode(node_info).decode())
            stack.callback(path.unlink, missing_ok=True)
        yield


def find_running_node() -> NodeInfo | None:
    """Returns the running node, if any. An unlocked `node.json` is stale, from a crash."""
    path = get_data_directory() / "node.json"
    try:
        node_info = msgspec.json.decode(path.read_bytes(), type=NodeInfo)
        with FileLock(path.with_suffix(".lock"), timeout=0):
            return None
    except Timeout:
        return node_info
    except OSError, msgspec.DecodeError:
        return None
