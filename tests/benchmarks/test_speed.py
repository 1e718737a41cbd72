"""Tests the benchmarks' result verification, target evaluation and charts."""

import asyncio
from xml.etree import ElementTree

import pytest

from benchmarks.chart import Bar, render_bar_chart
from benchmarks.environment import Testbed
from benchmarks.load import PROTOCOLS, CallFailedError, McpClient, generate_load
from benchmarks.report import Row, format_table


@pytest.fixture(scope="module")
def mesh():
    with Testbed() as testbed:
        yield testbed.start_mesh({"name": "up", "url": testbed.start_upstream().url})


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_load_generator_counts_only_successful_calls(mesh, protocol):
    async with McpClient(mesh.url, protocol) as client:
        assert len((await generate_load(mesh.build_echo_call(client), 4, calls=20)).latencies) == 20
        run = await generate_load(
            lambda _: client.call_for_text("up_echo", {}), 2, calls=3, allow_failures=True
        )
        assert (len(run.latencies), len(run.failures)) == (0, 3)
        with pytest.raises(CallFailedError):
            await client.echo("up_missing", 1)


async def test_incorrect_result_aborts_run_even_if_failures_are_allowed():
    class StaleClient(McpClient):
        async def call_for_text(self, *_):
            await asyncio.sleep(0)
            return "<call -1>"

    with pytest.RaisesGroup(AssertionError):
        await generate_load(
            lambda number: StaleClient("").echo("echo", number), 1, calls=1, allow_failures=True
        )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            Row("a", "calls/s", [10.0, 499.9, 900.0], "b", [100.0], min_ratio=5),
            "4.9x | 5x: **missed**",
        ),
        (Row("a", "ms", [1.0], "b", [2.0], min_ratio=2), "2x | 2x: met"),
        (Row("a", "MiB", [130.0], upper_bound=130), "under 130 MiB: **missed**"),
    ],
)
def test_target_uses_median_and_ratio_is_rounded_down(row, expected):
    assert expected in format_table([row])


def test_table_for_docs_omits_targets():
    table = format_table([Row("a", "ms", [1.0], "b", [2.0], min_ratio=2)], include_targets=False)
    header, _, row = table.splitlines()
    assert header == "|  | Mesh | Baseline | Ratio |"
    assert row == "| a | 1.00 ms | b: 2.00 ms | 2x |"


def test_chart_is_valid_svg_with_proportional_bars():
    svg = render_bar_chart(
        {"<a>": [Bar("b & c", 4, "4"), Bar("d", 1, "1", highlighted=True)]}, "A chart"
    )
    long_width, short_width = (
        float(r.get("width")) for r in ElementTree.fromstring(svg).findall("{*}rect")
    )
    assert long_width == 4 * short_width
