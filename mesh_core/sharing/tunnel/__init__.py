"""The tunnel: HTTP requests multiplexed over one WebSocket, which the tunnel agent opens.

`frames` is the codec, `multiplexer` has the streams and flow control, and `headers` the header
allowlist. The bridge and the tunnel agent run the same code, and neither trusts the other.
"""

from mesh_core.limits import MAX_WEBSOCKET_MESSAGE_BYTES

SUBPROTOCOL = "toolmesh.tunnel.v1"
TUNNEL_PATH = "/relay/tunnel"
PREFLIGHT_PATH = "/remote-servers/preflight"

MAX_TUNNEL_MESSAGE_BYTES = MAX_WEBSOCKET_MESSAGE_BYTES
# The WebSocket close code after which a tunnel agent does not reconnect.
EVICTED_CLOSE_CODE = 4403
# On a 503 from a bridge: the reason why the request did not reach the tool.
UNDELIVERED_HEADER = "Toolmesh-Undelivered"
