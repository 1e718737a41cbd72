"""Builds the client for a Redis URL: one server, a primary behind Sentinels, or a Cluster."""

import contextlib
import re
from typing import Any, cast
from urllib.parse import unquote, urlsplit

from redis.asyncio import ConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError, ResponseError

from mesh_core.errors import ConfigError

MAX_CONNECTIONS = 64
# Short enough to try another Sentinel or Cluster node within one command's timeout.
_NODE_TIMEOUT_SECONDS = 0.3

_SENTINEL_URL_FORMAT = "redis+sentinel://HOST:26379[,HOST...]/SERVICE[/DB]"
_CLUSTER_URL_FORMAT = "redis+cluster://HOST:6379[,HOST...]"
_MULTI_HOST_URL = re.compile(
    r"(?P<scheme>rediss?)\+(?P<mode>sentinel|cluster)://(?P<credentials>[^@/]*@)?"
    r"(?P<hosts>[^@/?]+)(?:/(?P<service>[^@/?]*))?(?P<rest>/\d+)?(?P<query>\?.*)?"
)


class ServerClient:
    """A client for one address, which may resolve to another server after a failover."""

    key_prefix = "toolmesh"

    def __init__(self, url: str) -> None:
        pool = ConnectionPool.from_url(url, max_connections=MAX_CONNECTIONS)
        # Raises immediately for an unknown query parameter.
        cast(Any, pool).make_connection()
        self.redis = Redis.from_pool(pool)

    async def check_topology(self) -> None:
        """Raises `ConfigError` if the server requires another URL scheme."""
        try:
            # Unlike INFO, HELLO is allowed by every ACL.
            reply = await cast(Any, self.redis).execute_command("HELLO")
            # RESP2 sends a map as a flat list.
            mode = reply[reply.index(b"mode") + 1] if isinstance(reply, list) else reply[b"mode"]
            shard_count = 1
            if mode == b"cluster":
                shard_count = int((await self.redis.cluster("INFO"))["cluster_size"])
        except ResponseError:
            return
        if mode == b"sentinel":
            raise ConfigError(f"--redis is a Sentinel. Use the format {_SENTINEL_URL_FORMAT}.")
        if shard_count > 1:
            message = f"--redis is a Cluster of {shard_count} shards. Use {_CLUSTER_URL_FORMAT}."
            raise ConfigError(message)

    async def refresh_primary(self) -> None:
        """Runs before each probe."""

    async def disconnect(self) -> None:
        """Makes the next command resolve the address again."""
        await self.redis.connection_pool.disconnect(inuse_connections=False)

    async def close(self) -> None:
        await self.redis.aclose()


class SentinelClient(ServerClient):
    def __init__(self, addresses: list[tuple[str, int]], service: str, **options: Any) -> None:
        sentinel_options = {name: options[name] for name in options if name.startswith("ssl")} | {
            "username": options.pop("sentinel_username", None),
            "password": options.pop("sentinel_password", None),
            "socket_timeout": _NODE_TIMEOUT_SECONDS,
            "socket_connect_timeout": _NODE_TIMEOUT_SECONDS,
        }
        self._sentinel = Sentinel(addresses, sentinel_kwargs=sentinel_options)
        self.redis = self._sentinel.master_for(service, max_connections=MAX_CONNECTIONS, **options)
        cast(Any, self.redis.connection_pool).make_connection()

    async def check_topology(self) -> None: ...

    async def refresh_primary(self) -> None:
        """A replaced primary accepts writes, and loses them, until a Sentinel demotes it."""
        with contextlib.suppress(RedisError):
            await cast(Any, self.redis.connection_pool).get_master_address()

    async def close(self) -> None:
        await super().close()
        await self._sentinel.aclose()


class ClusterClient(ServerClient):
    # The scripts use several keys, so a hash tag keeps all keys in one slot.
    key_prefix = "{toolmesh}"

    def __init__(self, addresses: list[tuple[str, int]], **options: Any) -> None:
        options.setdefault("socket_connect_timeout", _NODE_TIMEOUT_SECONDS)
        cluster = RedisCluster(
            startup_nodes=[ClusterNode(*address) for address in addresses],
            require_full_coverage=False,
            max_connections=MAX_CONNECTIONS,
            retry=Retry(NoBackoff(), 0),
            **options,
        )
        self.redis = cast(Redis, cluster)

    async def check_topology(self) -> None: ...

    async def disconnect(self) -> None:
        """The next command reads the slot map again."""
        await self.redis.aclose()


def create_client(url: str) -> ServerClient:
    """Does no I/O. Raises `ConfigError`, whose message never includes `url`."""
    try:
        if match := _MULTI_HOST_URL.fullmatch(url):
            return _create_multi_host_client(**match.groupdict(""))
        return ServerClient(url)
    except ValueError, TypeError, RedisError, RedisClusterException:
        raise ConfigError(
            "The Redis URL is not valid. Use the format redis://HOST:6379/0, "
            f"{_SENTINEL_URL_FORMAT} or {_CLUSTER_URL_FORMAT}, with `rediss` for TLS."
        ) from None


def _create_multi_host_client(
    scheme: str, mode: str, credentials: str, hosts: str, service: str, rest: str, query: str
) -> ServerClient:
    options: dict[str, Any] = {**parse_url(f"redis://{credentials}{rest}{query}")}
    options["ssl"] = scheme == "rediss"
    default_port = 26379 if mode == "sentinel" else 6379
    parsed_hosts = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(host.hostname or "", host.port or default_port) for host in parsed_hosts]
    if mode == "sentinel" and service:
        return SentinelClient(addresses, unquote(service), **options)
    if mode == "cluster" and service in ("", "0"):
        return ClusterClient(addresses, **options)
    raise ValueError("A Sentinel URL must name a service. A Cluster URL must use database 0.")
