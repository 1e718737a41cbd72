import copy
import os
import secrets
import subprocess

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mesh_core import __version__
from tests.support.manifests import (
    COMPONENTS,
    VARIANTS,
    build_manifests,
    get_objects,
    get_pod_template,
)
from tests.support.processes import Processes, find_free_port, find_program

parametrize_variants = pytest.mark.parametrize("variant", VARIANTS)


def matches_selector(selector, template):
    return selector.items() <= template["metadata"]["labels"].items()


@parametrize_variants
@pytest.mark.parametrize("component", COMPONENTS)
def test_service_and_disruption_budget_select_only_their_deployment(variant, component):
    name = f"toolmesh-{component}"
    service = get_objects(variant, "Service")[name]["spec"]
    budget = get_objects(variant, "PodDisruptionBudget")[name]["spec"]
    deployments = get_objects(variant, "Deployment")
    for selector in (service["selector"], budget["selector"]["matchLabels"]):
        selected_names = [
            n for n, d in deployments.items() if matches_selector(selector, d["spec"]["template"])
        ]
        assert selected_names == [name]
    (container,) = get_pod_template(variant, component)["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    # A headless Service maps no ports, so the numbers must be equal.
    assert {port["targetPort"]: port["port"] for port in service["ports"]} == ports
    assert (service.get("clusterIP") == "None") == ("grpc" in ports)
    assert (service.get("sessionAffinity") == "ClientIP") == ("http" in ports)
    assert container["image"] == f"tooluniverse-mesh:{__version__}"


@parametrize_variants
def test_manifests_contain_no_secret_and_only_registry_gets_admin_key(variant):
    assert not get_objects(variant, "Secret")
    for component in COMPONENTS:
        (container,) = get_pod_template(variant, component)["spec"]["containers"]
        secret_variables = {v["name"] for v in container["env"] if "valueFrom" in v}
        assert "TOOLUNIVERSE_MESH_KEY" in secret_variables
        assert ("TOOLUNIVERSE_ADMIN_KEY" in secret_variables) == (component == "registry")


def test_grace_period_exceeds_drain_timeout():
    (settings,) = (item["data"] for item in get_objects("base", "ConfigMap").values())
    shutdown_seconds = sum(
        int(settings[f"TOOLUNIVERSE_{k}"]) for k in ("SHUTDOWN_DELAY", "DRAIN_TIMEOUT")
    )
    for component in COMPONENTS:
        assert (
            get_pod_template("base", component)["spec"]["terminationGracePeriodSeconds"]
            > shutdown_seconds
        )


def is_allowed(direction, pod, peer, port):
    """Returns whether a policy on `pod` allows traffic with `peer`, in the same namespace."""
    for policy in get_objects("base", "NetworkPolicy").values():
        if not matches_selector(policy["spec"]["podSelector"]["matchLabels"], pod):
            continue
        for rule in policy["spec"][direction]:
            peers = rule.get("from") or rule.get("to")
            if ("ports" not in rule or {"port": port} in rule["ports"]) and (
                not peers
                or {"namespaceSelector": {}} in peers
                or any(
                    matches_selector(p["podSelector"]["matchLabels"], peer)
                    for p in peers
                    if "podSelector" in p
                )
            ):
                return True
    return False


@pytest.mark.parametrize(
    ("source", "target", "port", "expected"),
    [
        ("bridge", "invoker", "grpc", True),
        ("bridge", "registry", "grpc", True),
        ("invoker", "registry", "grpc", True),
        ("invoker", "bridge", "http", True),
        ("unrelated", "bridge", "http", True),
        ("unrelated", "invoker", "grpc", False),
        ("unrelated", "registry", "grpc", False),
        ("registry", "invoker", "grpc", True),
        ("registry", "bridge", "http", False),
        ("invoker", "bridge", "ops", False),
    ],
)
def test_network_policies_allow_only_required_traffic(source, target, port, expected):
    server = get_pod_template("base", target)
    ports = server["spec"]["containers"][0]["ports"]
    (port_number,) = (p["containerPort"] for p in ports if p["name"] == port)
    if source == "unrelated":
        is_permitted = is_allowed("ingress", server, {"metadata": {"labels": {}}}, port_number)
    else:
        client = get_pod_template("base", source)
        is_permitted = is_allowed("egress", client, server, port_number)
        is_permitted &= is_allowed("ingress", server, client, port_number)
    assert is_permitted == expected


def start_api_server(processes, directory):
    """Returns the API server process and the kubectl flags that connect to it."""
    etcd, peer = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    processes.start(
        find_program("etcd"),
        f"--data-dir={directory}/etcd",
        f"--listen-client-urls={etcd}",
        f"--advertise-client-urls={etcd}",
        f"--listen-peer-urls={peer}",
    )
    token, port = secrets.token_hex(), find_free_port()
    (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
    (directory / "signing.key").write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    server = processes.start(
        find_program("kube-apiserver"),
        f"--etcd-servers={etcd}",
        f"--cert-dir={directory}",
        f"--secure-port={port}",
        f"--token-auth-file={directory}/tokens",
        f"--service-account-key-file={directory}/signing.key",
        f"--service-account-signing-key-file={directory}/signing.key",
        "--service-account-issuer=https://127.0.0.1",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
    ).wait_for_port(port)
    flags = [f"--server=https://127.0.0.1:{port}", f"--token={token}", f"--cache-dir={directory}"]
    flags += [f"--certificate-authority={directory}/apiserver.crt", f"--kubeconfig={os.devnull}"]
    return server, flags


def build_operator_crd(kind):
    """Returns a CRD for a Prometheus Operator kind. It does not validate `spec`."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    """Submits objects to a real API server as a dry run, with warnings treated as errors."""
    directory = tmp_path_factory.mktemp("kubernetes")

    def run_kubectl(*args, objects=()):
        command = [find_program("kubectl"), *flags, "--warnings-as-errors", *args]
        text = yaml.safe_dump_all(objects)
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=90)

    with Processes(directory) as processes:
        server, flags = start_api_server(processes, directory)
        server.wait_for(lambda: run_kubectl("get", "--raw=/readyz").returncode == 0)
        prerequisites = [
            item
            for item in build_manifests("base")
            if item["kind"] in ("Namespace", "ServiceAccount")
        ]
        prerequisites += map(build_operator_crd, ("ServiceMonitor", "PrometheusRule"))
        run_kubectl("apply", "--filename=-", objects=prerequisites).check_returncode()
        run_kubectl("wait", "--for=condition=Established", "crd", "--all").check_returncode()
        options = ("--dry-run=server", "--validate=strict", "--filename=-")
        yield lambda objects: run_kubectl("apply", *options, objects=objects)


def build_pod(deployment):
    """The Pod Security level is enforced on pods, and no controller runs here to create them."""
    template = deployment["spec"]["template"]
    metadata = deployment["metadata"] | template["metadata"]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.slow
@parametrize_variants
def test_an_api_server_accepts_the_manifests_and_their_pods(dry_run, variant):
    objects = [
        *build_manifests(variant),
        *map(build_pod, get_objects(variant, "Deployment").values()),
    ]
    process = dry_run(objects)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("(server dry run)") == len(objects)


@pytest.mark.slow
def test_api_server_rejects_restricted_level_violations_and_unknown_fields(dry_run):
    deployment = copy.deepcopy(get_objects("base", "Deployment")["toolmesh-invoker"])
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    # The baseline level would allow this.
    del container["securityContext"]["capabilities"]
    for item in (deployment, build_pod(deployment)):
        process = dry_run([item])
        assert process.returncode != 0
        assert 'PodSecurity "restricted' in process.stderr
    container["livenesProbe"] = {}
    assert "unknown field" in dry_run([deployment]).stderr
