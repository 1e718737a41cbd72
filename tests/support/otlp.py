"""An OTLP receiver on loopback, for HTTP or gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@dataclass
class Span:
    service: str
    name: str
    trace_id: str
    id: str
    parent: str
    attributes: dict
    failed: bool


def _decode_attributes(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class OtlpReceiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, protocol="http/protobuf"):
        self.protocol = protocol
        self.exports = []

    @property
    def env(self):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "200",
        }

    @property
    def spans(self):
        return [
            Span(
                _decode_attributes(group.resource.attributes)["service.name"],
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                _decode_attributes(span.attributes),
                span.status.code == span.status.STATUS_CODE_ERROR,
            )
            for export in list(self.exports)
            for group in export.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def Export(self, request, context):
        self.exports.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def __enter__(self):
        self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        return self

    def __exit__(self, *_):
        self._stop()

    def _serve_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        self.port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        return lambda: server.stop(None).wait()

    def _serve_http(self):
        exports = self.exports

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    exports.append(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = server.server_port
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return lambda: (server.shutdown(), server.server_close())
