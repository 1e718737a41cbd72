"""A loopback REST API that counts the requests for each row `n`, and tools that call it."""

import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.processes import find_free_port
from tests.support.sdk import build_schema


class _Handler(BaseHTTPRequestHandler):
    def send_row(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        api, n = self.server.api, int(self.path.rpartition("/")[2])
        with api.lock:
            api.request_counts[n] += 1
        status = api.handle_row(n) or 200
        body = json.dumps({"n": n}).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = send_row

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class CountingApi:
    def __init__(self):
        self.port, self.lock, self.request_counts = find_free_port(), threading.Lock(), Counter()
        # May block. Returns a status code, or None for 200.
        self.handle_row = lambda n: None
        self._server = None

    def start(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.api = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def build_tool_configs(self, **settings):
        """`read_row` is repeatable, and `write_row` is not."""
        endpoint = f"http://127.0.0.1:{self.port}/rows/{{n}}"
        return [
            {
                "name": name,
                "type": "BaseRESTTool",
                "description": "Sends one row.",
                "parameter": build_schema("n", n="integer"),
                "fields": {"endpoint": endpoint, "method": method},
                "settings": settings,
            }
            for name, method in (("read_row", "GET"), ("write_row", "POST"))
        ]
