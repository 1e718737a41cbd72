"""A cluster's traces, audit log and dashboard, and the absence of secrets from its output."""

import contextlib
import json
import subprocess
import threading
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.support.cluster import ReplicatedCluster
from tests.support.manifests import DEPLOY
from tests.support.mesh import get_http_status
from tests.support.otlp import OtlpReceiver
from tests.support.processes import find_free_port, find_program, run_tu
from tests.support.recorder import Recorder
from tests.support.telemetry import Scrape, parse_json_lines, run_python
from tests.support.throttling_upstream import build_throttling_upstream
from tests.support.traffic import LoadGenerator, call_tool, generate_call_id
from tests.support.upstream import RpcError, Status, build_upstream_command
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SECRET = "marker-upstream-secret"
REDIS_PASSWORD = "marker-redis-password"


@pytest.fixture(scope="module")
def receiver():
    with OtlpReceiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, receiver):
    env = receiver.env | {"UPSTREAM_SECRET": SECRET, "TOOLUNIVERSE_LOG_LEVEL": "debug"}
    with ReplicatedCluster(tmp_path_factory.mktemp("cluster"), env, REDIS_PASSWORD) as cluster:
        yield cluster


def read_log_lines(services):
    return [line for service in services for line in parse_json_lines(service.output)]


def wait_for_span_chains(cluster, receiver, call_id, min_length):
    """Returns the ancestor spans, nearest first, of each upstream request with `call_id`."""

    def collect_chains():
        spans = {(span.trace_id, span.id): span for span in receiver.spans}
        chains = []
        for request in cluster.upstream.calls:
            if request.arguments.get("call_id") == call_id:
                _, trace_id, parent, _ = request.meta["traceparent"].split("-")
                chains.append([])
                while span := spans.get((trace_id, parent)):
                    chains[-1].append(span)
                    parent = span.parent
        return all(len(chain) >= min_length for chain in chains) and chains

    return wait_until(collect_chains)


def test_one_trace_spans_the_mcp_client_each_attempt_and_the_upstream(cluster, receiver):
    call_id, trace_id, client_span = generate_call_id(), generate_call_id() * 2, generate_call_id()
    parent = f"00-{trace_id}-{client_span}-01"
    assert cluster.call("flaky", {"call_id": call_id}, traceparent=parent) == ("ok", call_id)

    first_chain, second_chain = wait_for_span_chains(cluster, receiver, call_id, 3)
    assert [(span.service, span.name) for span in second_chain] == [
        ("tooluniverse-invoker", "attempt"),
        ("tooluniverse-invoker", "invoke"),
        ("tooluniverse-bridge", "tools/call"),
    ]
    assert first_chain[1:] == second_chain[1:]
    assert (second_chain[-1].trace_id, second_chain[-1].parent) == (trace_id, client_span)
    assert (first_chain[0].attributes["error.type"], second_chain[0].failed) == (
        "endpoint_failed",
        False,
    )
    assert second_chain[1].attributes["toolmesh.attempts"] == 2

    def read_audit_lines():
        return [
            line for line in read_log_lines(cluster.invokers) if line.get("trace_id") == trace_id
        ]

    (line,) = wait_until(read_audit_lines)
    assert (line["principal"], line["tool"], line["outcome"]) == ("agent", "flaky", "ok")


@pytest.mark.parametrize("route", ["an invoker", "its own process"])
def test_one_trace_spans_the_sdk_and_the_upstream(cluster, receiver, route):
    call_id, is_remote = generate_call_id(), route == "an invoker"
    code = f"""
        from tooluniverse import ToolUniverse
        tu = ToolUniverse()
        if not {is_remote}:
            tu.load_mcp_tools([{cluster.upstream.url!r}], tool_prefix="own_")
        name = "flaky" if {is_remote} else "own_flaky"
        print(tu.run({{"name": name, "arguments": {{"call_id": {call_id!r}}}}}))
    """
    assert (
        call_id in run_python(code, receiver.env | (cluster.client_env if is_remote else {})).stdout
    )
    first_chain, second_chain = wait_for_span_chains(cluster, receiver, call_id, 3)
    assert [span.name for span in second_chain] == ["attempt", "invoke", "run"]
    assert (second_chain[-1].service, second_chain[-1].parent) == ("tooluniverse-sdk", "")
    assert first_chain[1:] == second_chain[1:]


def test_admin_changes_are_audited_whether_accepted_or_rejected(cluster):
    service_env = cluster.client_env | {"TOOLUNIVERSE_ADMIN_KEY": cluster.service_key}
    assert run_tu("key", "create", "seized", "--role", "admin", env=service_env).returncode != 0
    assert cluster.run_tu("key", "create", "audited", "--role", "caller").returncode == 0

    def read_audit_entries():
        lines = [
            line for line in read_log_lines(cluster.registries) if line.get("audit") == "apply"
        ]
        return [(line["principal"], line["outcome"], line["puts"]) for line in lines]

    wait_until(lambda: ("admin", "ok", ["key/audited"]) in read_audit_entries())
    assert ("admin", "ok", ["upstream/ledger"]) in read_audit_entries()
    wait_until(lambda: ("service", "permission_denied", ["key/seized"]) in read_audit_entries())


def build_secret_config(cluster, recorder):
    """Returns a config with a secret in each field that accepts one, for up and down upstreams."""
    reference, unreachable_url = "${env:UPSTREAM_SECRET}", f"http://127.0.0.1:{find_free_port()}"
    credentials = {"auth_env": "UPSTREAM_SECRET", "headers": {"X-Key": reference}}
    failing_command = ["sh", "-c", 'echo "bad key $KEY" >&2; exit 1']
    upstreams = [
        {"name": "keyed", "url": f"{cluster.upstream.url}?key={reference}", **credentials},
        {"name": "dead", "url": f"{unreachable_url}/mcp?key={reference}", **credentials},
        {"name": "child", "command": list(build_upstream_command()), "env": {"KEY": reference}},
        {"name": "noisy", "command": failing_command, "env": {"KEY": reference}},
        {"name": "absent", "command": ["no-such-program", "--key", reference]},
    ]
    tools = [
        {
            "name": name,
            "type": "BaseRESTTool",
            "description": "Takes a key.",
            "parameter": {"type": "object", "properties": {}},
            "fields": {"endpoint": f"{origin}/x?key={reference}", "headers": {"X-Key": reference}},
        }
        for name, origin in (("rest", recorder.url), ("dead_rest", unreachable_url))
    ]
    return {"upstreams": upstreams, "tools": tools}


def call_tools_with_secrets(cluster):
    """Returns each call's result text. Several of these upstreams echo the secret."""

    @cluster.upstream.add_tool
    async def leak_secret(status: int = 0):
        message = f"bad key {SECRET}"
        raise Status(status, body=message.encode()) if status else RpcError(-32000, message)

    with Recorder() as recorder:
        apply_result = cluster.apply(**build_secret_config(cluster, recorder))
        assert apply_result.returncode == 0, apply_result.stderr
        cluster.wait_for_config()
        recorder.queue_response(f"bad key {SECRET}".encode(), 401)
        tools = "keyed_echo keyed_leak_secret child_echo rest dead_rest dead_x noisy_x absent_x"
        results = {tool: cluster.call(tool, {}, explain=True) for tool in tools.split()}
    for status in (401, 500):
        results[status] = cluster.call("keyed_leak_secret", {"status": status})
    assert (
        recorder.last_request.headers["X-Key"]
        == cluster.upstream.calls[-1].headers["X-Key"]
        == SECRET
    )
    assert results["keyed_echo"].outcome == results["child_echo"].outcome == "ok"
    assert all("bad key" in results[tool].text for tool in ("keyed_leak_secret", "rest", "noisy_x"))
    return {f"call {name}": result.text for name, result in results.items()}


def collect_admin_outputs(cluster):
    outputs = {"export": cluster.run_tu("export").stdout}
    for args in ("list", "info rest", "find key", "status", "connections", "key list", "doctor"):
        result = cluster.run_tu(*args.split(), "--json")
        assert json.loads(result.stdout), (args, result.stderr)
        outputs[args] = result.stdout + result.stderr
    admin_headers = {"Authorization": f"Bearer {cluster.admin_key}"}
    for page in ("status", "tools", "tool?name=rest", "computers"):
        url = f"{cluster.bridges[0].url}/console/api/{page}"
        with urllib.request.urlopen(urllib.request.Request(url, headers=admin_headers)) as response:
            outputs[f"console {page}"] = response.read().decode()
    return outputs


def collect_outage_errors(cluster):
    """Returns the errors of store outages, which could leak the stores' passwords."""
    cluster.postgres.stop()
    cluster.wait_for_dependency("database", cluster.registries, up=False)
    outputs = {"failed write": cluster.run_tu("disconnect", "dead").stderr}
    cluster.postgres.start()
    cluster.wait_for_dependency("database", cluster.registries, up=True)
    cluster.redis.suspend()
    cluster.wait_for_dependency("redis", cluster.invokers, up=False)
    outputs["rejected call"] = cluster.call("echo", {}, idempotencyKey="a").text
    cluster.redis.resume()
    cluster.wait_for_dependency("redis", cluster.invokers, up=True)
    return outputs


def test_a_marker_secret_is_in_no_output_of_any_service(cluster, receiver):
    argument, invalid_key = "marker-argument", "marker-wrong-key"
    assert cluster.call("echo", {"text": argument}).outcome == "ok"
    assert cluster.call("fail", {"status": argument}).outcome == "invalid_arguments"
    outputs = {"rejection": call_tool(cluster.bridges[0].mcp_url, invalid_key, "echo", {}).text}
    outputs |= (
        call_tools_with_secrets(cluster)
        | collect_admin_outputs(cluster)
        | collect_outage_errors(cluster)
    )
    outputs["database"] = subprocess.check_output(
        [find_program("pg_dump"), cluster.database], text=True
    )
    assert b"UPSTREAM_SECRET".hex() in outputs["database"]

    wait_until(lambda: "dead_rest" in str(receiver.spans))
    wait_until(lambda: "dead_rest" in str(read_log_lines(cluster.invokers)))
    telemetry = {
        "logs": "".join(service.output for service in cluster.services),
        "metrics": "".join(Scrape.from_port(service.ops_port).text for service in cluster.services),
        "traces": str(receiver.exports),
    }
    keys = [cluster.admin_key, cluster.service_key, cluster.caller_key, invalid_key]
    secrets = [SECRET, REDIS_PASSWORD, cluster.postgres.password, *keys]
    assert find_leaks(outputs | telemetry, secrets) == []
    assert find_leaks(telemetry, [argument]) == []
    upstream_requests = str([(dict(r.headers), r.params) for r in cluster.upstream.requests])
    assert find_leaks({"upstream": upstream_requests}, keys) == []


def find_leaks(outputs, secrets):
    """Also searches for the hex encoding, in which PostgreSQL dumps bytes."""
    return [
        (source, text[max(0, index - 200) : index + 50])
        for source, text in outputs.items()
        for secret in secrets
        for encoded_secret in (secret, secret.encode().hex())
        if (index := text.find(encoded_secret)) >= 0
    ]


def start_prometheus(cluster):
    """Starts Prometheus with the jobs and rules of deploy/, and the addresses of `cluster`."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    replicas = {"registry": cluster.registries, "invoker": cluster.invokers}
    for job in config["scrape_configs"]:
        ((name,),) = (entry["names"] for entry in job.pop("dns_sd_configs"))
        targets = [
            f"127.0.0.1:{replica.ops_port}" for replica in replicas.get(name, cluster.bridges)
        ]
        job["static_configs"] = [{"targets": targets}]
    (cluster.directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = find_free_port()
    cluster.processes.start(
        find_program("prometheus"),
        f"--config.file={cluster.directory}/prometheus.yml",
        f"--storage.tsdb.path={cluster.directory}/prometheus",
        f"--web.listen-address=127.0.0.1:{port}",
    ).wait_for(lambda: get_http_status(port, "/-/ready") == 200)

    def query_api(path, **query):
        url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    return query_api


def trigger_waits_and_limits(cluster, upstream):
    """Causes a learned rate limit, a pause and a recovery wait on the upstream `limited`."""
    for tool in ("metered", "paused") * 4:
        cluster.call(f"limited_{tool}", {})
    upstream.run(upstream.stop())
    restart = threading.Timer(0.5, lambda: upstream.run(upstream.start()))
    restart.start()
    cluster.call("limited_echo", {})
    restart.join()


def test_every_dashboard_query_returns_data_from_a_real_prometheus(cluster):
    dashboard = json.loads((DEPLOY / "grafana/dashboards/toolmesh.json").read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
    query_prometheus, empty_queries = start_prometheus(cluster), set(queries)

    def has_data(query):
        query = query.replace("$upstream", ".*").replace("$__rate_interval", "1m")
        return any(
            row["value"][1] != "NaN" for row in query_prometheus("query", query=query)["result"]
        )

    def has_data_for_all_queries():
        load.wait_for_calls(30)
        trigger_waits_and_limits(cluster, upstream)
        empty_queries.difference_update(list(filter(has_data, empty_queries)))
        return not empty_queries

    upstream = cluster.enter_context(build_throttling_upstream())
    assert cluster.apply(upstreams=[{"name": "limited", "url": upstream.url}]).returncode == 0
    tools = ("read", "flaky", "cached", "paced", "fail")
    # On a timeout, the assertion below names the queries.
    with LoadGenerator(cluster, tools, callers=4) as load, contextlib.suppress(AssertionError):
        wait_until(has_data_for_all_queries, timeout=60)
    assert (len(queries) > 25, empty_queries) == (True, set())
    assert "ledger" in query_prometheus(
        "label/upstream/values", **{"match[]": "toolmesh_calls_total"}
    )

    def fetch_rules():
        return [rule for group in query_prometheus("rules")["groups"] for rule in group["rules"]]

    wait_until(lambda: {rule["health"] for rule in fetch_rules()} == {"ok"})
    wait_until(lambda: fetch_rules()[0]["state"] == "inactive")
    assert fetch_rules()[0]["name"] == "ToolmeshServiceDown"
