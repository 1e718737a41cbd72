"""`tu status`: shows upstream health and recent failures."""

from collections import Counter
from datetime import datetime

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.settings import Setting
from tooluniverse.cli.mesh_target import resolve_mesh
from tooluniverse.cli.output import TEXT_FORMAT, OutputFormat, OutputWriter
from tooluniverse.cli.sdk_factory import MeshAddress, open_universe
from tooluniverse.cli.terminal import format_count, format_one_line, format_rate, print_stderr

_MAX_DISPLAYED_FAILURES = 10


def read_status(mesh: str) -> JsonObject:
    """Returns the status of `mesh`, or of a running `tu up`, which has the call statistics."""
    target = resolve_mesh(mesh, "status")
    if not target.address and (registry := Setting.REGISTRY.read()):
        print_stderr(
            f"Warning: this is the local configuration, not that of the registry at {registry}."
            " For a cluster, set TOOLUNIVERSE_MESH to an invoker's host:port."
        )
    with open_universe(target, log_level="error") as universe:
        return universe.status() | {"mesh": target.address}


def show_status(*, mesh: MeshAddress = "", output: OutputFormat = TEXT_FORMAT) -> None:
    """Show the tools, each upstream's health, and recent failures."""
    with output.open_writer() as writer:
        status = read_status(mesh)
        if writer.is_json:
            writer.write_json(status | _build_compatibility_fields(status))
        else:
            _write_status(writer, status)


def _build_compatibility_fields(status: JsonObject) -> JsonObject:
    counts = Counter[str](status["categories"])
    total, top_counts = status["total_tools"], dict(counts.most_common(10))
    return {"tools_loaded": total, "categories": len(counts), "top_categories": top_counts}


def list_upstream_errors(upstream: JsonObject) -> list[str]:
    lines = list(upstream["problems"])
    if upstream["health"] != "up" and (cause := _format_cause(upstream)):
        lines = [cause, *(line for line in lines if line not in cause)]
    for endpoint in upstream["endpoints"]:
        if (error := endpoint["last_error"]) and not any(error in line for line in lines):
            lines.append(f"{endpoint['address']}: {error}")
        if endpoint["open_tools"]:
            lines.append(f"Breaker open for: {', '.join(endpoint['open_tools'])}")
    return lines


def _format_cause(upstream: JsonObject) -> str:
    return ": ".join(filter(None, (upstream["cause"], upstream["cause_detail"])))


def _write_status(writer: OutputWriter, status: JsonObject) -> None:
    mesh = status["mesh"]
    location = f"the mesh at {mesh}" if mesh else "this process; no `tu up` runs"
    writer.write_line(f"ToolUniverse Mesh {status['version']} ({location})")
    summary = format_count(status["total_tools"], "tool")
    if gated_count := status["gated_tools_count"]:
        summary += f", and {gated_count:,} hidden until their API keys are set"
    writer.write_line(f"{summary}.\n")
    headings = ["upstream", "health", "tools", "calls", "failed"]
    headings += ["endpoint", "breaker", "busy", "limit"]
    rows = [row for upstream in status["upstreams"] for row in _format_rows(upstream)]
    writer.write_table(headings, rows)
    for upstream in status["upstreams"]:
        if lines := _format_details(upstream) + _format_restrictions(upstream):
            writer.write_line("\n  ".join([f"\n{upstream['name']}:", *lines]))
    for error in status["problems"]:
        writer.write_line(f"\n{format_one_line(error)}")
    if failures := status["recent_failures"][:_MAX_DISPLAYED_FAILURES]:
        writer.write_line("\nRecent failures:")
        headings = ["time", "tool", "reason", "message"]
        writer.write_table(headings, map(_format_failure_row, failures))


def _format_details(upstream: JsonObject) -> list[str]:
    """Returns the errors and, after a failure, any subprocess stderr that they do not include."""
    errors = list_upstream_errors(upstream)
    if upstream["health"] == "up" and (cause := _format_cause(upstream)):
        errors = [cause, *errors]
    lines = ["\n    ".join(filter(None, map(str.rstrip, text.splitlines()))) for text in errors]
    if errors or upstream["failures"]:
        tails = [endpoint["stderr"] for endpoint in upstream["endpoints"]]
        new_tails = [tail for tail in tails if not any(tail in text for text in errors)]
        lines += [f"stderr| {line}" for tail in new_tails for line in tail.splitlines()[-5:]]
    return lines


def _format_restrictions(upstream: JsonObject) -> list[str]:
    """Returns a line for the waiting calls, and for each ejection and learned rate limit."""
    lines = []
    if waiting_count := upstream["waiting_calls"]:
        lines.append(f"{format_count(waiting_count, 'call')} waiting for recovery")
    for endpoint in upstream["endpoints"]:
        address = endpoint["address"]
        if tools := endpoint["ejected_tools"]:
            lines.append(f"{address}: ejected for {', '.join(tools)}")
        for limit in endpoint["learned_rate_limits"]:
            parts = [f"paused for {limit['pause_seconds']:,.1f} s"] * bool(limit["pause_seconds"])
            if limit["rate"]:
                parts.append(f"learned rate limit {format_rate(limit['rate'])}")
            lines.append(f"{address}: {limit['tool']}: {', '.join(parts)}")
    return lines


def _format_rows(upstream: JsonObject) -> list[tuple[object, ...]]:
    cells = tuple(upstream[key] for key in ("name", "health", "tools", "calls", "failures"))
    endpoint_cells = [_format_endpoint_cells(endpoint) for endpoint in upstream["endpoints"]]
    first_endpoint, *replicas = endpoint_cells or [("", "", "", "")]
    return [cells + first_endpoint, *(("",) * len(cells) + replica for replica in replicas)]


def _format_endpoint_cells(endpoint: JsonObject) -> tuple[object, ...]:
    busy_count = endpoint["in_flight"] + endpoint["queued"]
    # An invoker of an earlier release reports no limit.
    mode = endpoint["concurrency_mode"]
    limit = f"{endpoint['concurrency_limit']} ({mode})" if mode else ""
    return endpoint["address"], endpoint["breaker"], busy_count, limit


def _format_failure_row(failure: JsonObject) -> tuple[str, ...]:
    timestamp = datetime.fromtimestamp(failure["at"]).strftime("%H:%M:%S")
    return timestamp, failure["tool"], failure["reason"], failure["message"]
