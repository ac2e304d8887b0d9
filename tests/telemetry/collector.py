"""An OTLP receiver on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def labels(thing):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in thing.attributes}


class Collector(ThreadingHTTPServer):
    """It answers with `status`, once `answers` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status, self.answers = 200, threading.Event()
        self.answers.set()
        self.raw, self.spans, self.points = b"", [], {}

    def take(self, path, body):
        self.raw += body
        if path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.spans += [span for scope in resource.scope_spans for span in scope.spans]
            return
        for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            process = labels(resource.resource)["service.instance.id"]
            for metric in (metric for scope in resource.scope_metrics for metric in scope.metrics):
                for point in getattr(metric, metric.WhichOneof("data")).data_points:
                    self.points[metric.name, process, tuple(sorted(labels(point).items()))] = point

    def total(self, name, **wanted):
        """The sum of a metric's series, each at its latest. Of a histogram, the number of samples."""
        found = [
            point.count if hasattr(point, "count") else getattr(point, point.WhichOneof("value"))
            for (metric, _, has), point in list(self.points.items())
            if metric == name and wanted.items() <= set(has)
        ]
        return sum(found) if found else None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.take(self.path, self.rfile.read(int(self.headers["Content-Length"])))
        self.server.answers.wait()
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def collecting():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.answers.set()
            server.shutdown()
