"""Server memory usage after large results. Measures pages and bytes, never time."""

import os
import platform
import re
from pathlib import Path

import pytest

from benchmarks import environment
from benchmarks.speed.payloads import PeakMemoryTracker
from benchmarks.speed.probes import MIB, measure_blob_latency
from tests.support.processes import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tests glibc's heap"),
]

RESULT_BYTES = 4_000_000
IMAGE_SETTINGS = dict(re.findall(r"(MALLOC_\w+)=(\d+)", (ROOT / "deploy/Dockerfile").read_text()))


@pytest.fixture
def testbed(monkeypatch):
    """A testbed whose servers use the container image's allocator settings."""
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)
    for name, value in IMAGE_SETTINGS.items():
        monkeypatch.setenv(name, value)
    with environment.Testbed() as testbed:
        yield testbed


def count_page_faults(server):
    return int(Path(f"/proc/{server.processes[0].pid}/stat").read_text().split(")")[-1].split()[7])


def start_idle_mesh(testbed):
    """Returns the mesh, and its resident memory after small calls."""
    mesh = testbed.start_mesh({"name": "up", "url": testbed.start_upstream().url})
    measure_blob_latency(mesh, 10)
    return mesh, mesh.get_rss_bytes()


def test_memory_is_reused_between_results(testbed):
    mesh, idle_memory = start_idle_mesh(testbed)
    measure_blob_latency(mesh, RESULT_BYTES)

    initial_faults = count_page_faults(mesh)
    measure_blob_latency(mesh, RESULT_BYTES, calls=20)

    # Each result occupies twice the page count of this limit.
    assert (count_page_faults(mesh) - initial_faults) / 20 < RESULT_BYTES / 4096 / 2
    assert mesh.get_rss_bytes() < idle_memory + int(IMAGE_SETTINGS["MALLOC_TRIM_THRESHOLD_"])


def test_memory_is_released_when_idle_with_low_thresholds(testbed, monkeypatch):
    # glibc has no timer: freed memory is either retained for reuse or returned at once.
    for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.setenv(name, str(128 * 1024))
    mesh, idle_memory = start_idle_mesh(testbed)

    measure_blob_latency(mesh, RESULT_BYTES, calls=25)

    mesh.processes[0].wait_for(lambda: mesh.get_rss_bytes() < idle_memory + 3 * MIB)


def test_memory_is_bounded_without_allocator_settings(testbed, monkeypatch):
    for name in IMAGE_SETTINGS:
        monkeypatch.delenv(name)
    mesh, idle_memory = start_idle_mesh(testbed)

    for size in (RESULT_BYTES, 1000, MIB, 300_000) * 5:
        measure_blob_latency(mesh, size)

    # The results total 130 MB.
    assert mesh.get_rss_bytes() < idle_memory + 8 * RESULT_BYTES


def test_bridge_memory_is_bounded_across_grpc_threads(testbed):
    cluster = testbed.start_cluster({"name": "up", "url": testbed.start_upstream().url})
    peak = PeakMemoryTracker(cluster)

    measure_blob_latency(cluster, MIB, calls=200)

    # With one arena per thread, growth exceeds 10 MiB. The benchmarks check the 5 MiB target.
    assert peak.get_growth() < 7 * MIB
