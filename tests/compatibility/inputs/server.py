"""A stdio MCP server. Each result has a new `nonce`, so an equal result was not run again."""

import hashlib
import json
import os
import sys
import uuid
from pathlib import Path

TOOLS = [
    {"name": name, "inputSchema": {"type": "object"}}
    for name in ("search", "order", "reject", "hang")
]


def handle_request(method, params):
    if method == "initialize":
        info = {"name": "shop", "version": "1"}
        version = "2025-06-18"
        return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        return {"tools": TOOLS}
    token_digest = hashlib.sha256(os.environ["API_TOKEN"].encode()).hexdigest()
    text = json.dumps({"nonce": uuid.uuid4().hex, "token_digest": token_digest})
    return {"content": [{"type": "text", "text": text}], "isError": params["name"] == "reject"}


for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params", {})
    if "id" not in request:
        continue
    if params.get("name") == "hang":
        Path(os.environ["MARKER_FILE"]).touch()
        continue
    response = {"error": {"code": -32601, "message": "Unknown method."}}
    if request["method"] in ("initialize", "tools/list", "tools/call"):
        response = {"result": handle_request(request["method"], params)}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | response), flush=True)
