"""Renders `metrics` in Prometheus's text format. Imported at the first scrape."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import REGISTRY, core, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mesh_core.telemetry.metrics import METRICS, SOURCES, Counter, Histogram, Labels, Metric

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4


class _MeshCollector(Collector):
    def collect(self) -> Iterator[core.Metric]:
        # Samples with equal labels are summed, which aggregates the `other` label.
        samples: dict[Metric, dict[Labels, float]] = defaultdict(lambda: defaultdict(float))
        for source in list(SOURCES.values()):
            for gauge, labels, value in source():
                samples[gauge][labels] += value
        for metric in METRICS:
            family = _build_family(metric, samples[metric])
            if family.samples:
                yield family


def _build_family(metric: Metric, samples: dict[Labels, float]) -> core.Metric:
    name = f"toolmesh_{metric.name}"
    if isinstance(metric, Histogram):
        histogram = HistogramMetricFamily(name, metric.help, labels=metric.labels)
        bounds = [*map(floatToGoString, metric.bounds), "+Inf"]
        for labels, (*counts, total) in metric.values.copy().items():
            histogram.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        return histogram
    family_type = CounterMetricFamily if isinstance(metric, Counter) else GaugeMetricFamily
    family = family_type(name, metric.help, labels=metric.labels)
    for labels, value in (metric.values.copy() if isinstance(metric, Counter) else samples).items():
        family.add_metric(labels, value)
    return family


def render_metrics() -> bytes:
    """Renders the process metrics, any that tools have registered, and the mesh's metrics."""
    return generate_latest(REGISTRY) + generate_latest(_MeshCollector())
