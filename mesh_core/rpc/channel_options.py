"""Overrides of gRPC's default channel and server options."""

from mesh_core.limits import MAX_MESSAGE_BYTES

# `MAX_MESSAGE_BYTES` limits the JSON payload. The extra 1 MiB is for the enclosing message.
MAX_WIRE_BYTES = MAX_MESSAGE_BYTES + 1024 * 1024
_MESSAGE_SIZE_OPTION = ("grpc.max_receive_message_length", MAX_WIRE_BYTES)

# Closes the connection to a disconnected or unresponsive peer, which cancels its calls.
_KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)

# A client queues any further RPCs, so a burst on one connection is buffered by the client.
MAX_STREAMS_PER_CONNECTION = 4096
# RPCs that gRPC has read and Python has not yet dispatched: 32 full connections.
MAX_PENDING_RPCS = 32 * MAX_STREAMS_PER_CONNECTION

SERVER_OPTIONS = (
    _MESSAGE_SIZE_OPTION,
    *_KEEPALIVE_OPTIONS,
    ("grpc.max_concurrent_streams", MAX_STREAMS_PER_CONNECTION),
    # This also counts ended streams that are not yet freed, so it rejects clients within the limit.
    ("grpc.http.overload_protection", 0),
    # By default, gRPC sends a bare CANCELLED from 1,000 pending RPCs, and for one pending for 30 s.
    ("grpc.server.max_pending_requests", MAX_PENDING_RPCS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_RPCS),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # The server disconnects clients that ping more often than this.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Otherwise a second server could bind the same port and receive some of the connections.
    ("grpc.so_reuseport", 0),
)

CHANNEL_OPTIONS = (
    _MESSAGE_SIZE_OPTION,
    *_KEEPALIVE_OPTIONS,
    # Otherwise `http_proxy` would apply even to loopback addresses.
    ("grpc.enable_http_proxy", 0),
    # The default back-off grows to 2 minutes, so calls would fail long after a server recovers.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
    # Despite its name, this is the timeout of one connection attempt.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    # A new client does not inherit an older one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # `InvokerClient` and `RegistryClient` decide which requests are safe to retry.
    ("grpc.enable_retries", 0),
)
