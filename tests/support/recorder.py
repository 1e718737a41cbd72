"""A loopback HTTP server that records requests and returns queued responses."""

import json
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class RecordedRequest:
    method: str
    # The path and query, exactly as sent.
    target: str
    headers: Message
    body: bytes


class Recorder(ThreadingHTTPServer):
    """Returns the responses from `queue_response` in order, and `{}` once the queue is empty."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.responses = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def queue_response(self, body=b"", status=200, **headers):
        """`body` is bytes, a JSON value, or a function that writes to the socket itself."""
        if not isinstance(body, bytes) and not callable(body):
            body, headers = (
                json.dumps(body).encode(),
                {"Content_Type": "application/json"} | headers,
            )
        self.responses.append((status, body, headers))

    @property
    def last_request(self):
        return self.requests[-1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        target = self.requestline.split(" ")[1]
        self.server.requests.append(
            RecordedRequest(self.command, target, self.headers, request_body)
        )
        status, body, headers = (
            self.server.responses.pop(0) if self.server.responses else (200, b"{}", {})
        )
        try:
            if callable(body):
                self.close_connection = True
                return body(self.wfile)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)
        except ConnectionError:
            self.close_connection = True

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def log_message(self, *args):
        pass
