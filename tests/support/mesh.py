"""Starts `tu up`, or a registry, an invoker and a bridge, as real processes on free ports.

Each `start_*` function takes a `Processes`, extra command-line arguments, and these options: `home`
(the data directory; by default the current `TOOLUNIVERSE_HOME`, so module-scoped fixtures must pass
one), `env` (extra environment variables) and `wait` (False skips the readiness wait).
"""

import http.client
import signal
from dataclasses import dataclass

from tests.support.processes import TU, Process, Processes, find_free_port, run_tu


def get_http_status(port, path):
    """Returns the status code of a GET on loopback, or None if the request fails."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except OSError, http.client.HTTPException:
        return None
    finally:
        connection.close()


@dataclass
class Service:
    processes: Processes
    command: list
    env: dict
    ops_port: int
    port: int | None = None
    grpc_port: int | None = None
    process: Process | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def mcp_url(self):
        return f"{self.url}/mcp"

    @property
    def address(self):
        """The gRPC address."""
        return f"127.0.0.1:{self.grpc_port}"

    @property
    def output(self):
        return self.process.output

    def is_ready(self):
        return get_http_status(self.ops_port, "/readyz") == 200

    def wait_ready(self):
        self.process.wait_for(self.is_ready)
        return self

    def start(self, wait=True):
        """Starts the process. After `stop`, it restarts on the same ports."""
        self.process = self.processes.start(*self.command, env=self.env)
        return self.wait_ready() if wait else self

    def stop(self, stop_signal=signal.SIGTERM):
        """Sends `stop_signal`, and returns the exit code."""
        return self.process.stop(stop_signal)

    def run_tu(self, *args, env=None):
        """Runs `tu` with this service's data directory and environment variables."""
        return run_tu(*args, env=self.env | (env or {}))


def _start_service(processes, args, port_names, home=None, env=None, wait=True):
    ports = {name: find_free_port() for name in (*port_names, "ops_port")}
    flags = [f"--{name.replace('_', '-')}={port}" for name, port in ports.items()]
    env = ({"TOOLUNIVERSE_HOME": str(home)} if home else {}) | (env or {})
    return Service(processes, [TU, *args, *flags], env, **ports).start(wait)


def _join_addresses(services):
    """Joins the addresses of `services`: a service, an address, or a list of either."""
    services = services if isinstance(services, list | tuple) else [services]
    return ",".join(getattr(service, "address", service) for service in services)


def start_tu_up(processes, *args, **options):
    return _start_service(processes, ["up", *args], ("port", "grpc_port"), **options)


def start_registry(processes, *args, **options):
    return _start_service(processes, ["registry", *args], ("grpc_port",), **options)


def start_invoker(processes, registry, *args, **options):
    command = ["invoker", "--registry", _join_addresses(registry), *args]
    return _start_service(processes, command, ("grpc_port",), **options)


def start_bridge(processes, invoker, registry, *args, **options):
    command = [
        "bridge",
        "--invoker",
        _join_addresses(invoker),
        "--registry",
        _join_addresses(registry),
    ]
    return _start_service(processes, [*command, *args], ("port",), **options)


@dataclass
class Cluster:
    registry: Service
    invoker: Service
    bridge: Service

    @property
    def mcp_url(self):
        return self.bridge.mcp_url

    @property
    def env(self):
        """The environment variables that connect the SDK and `tu` to this cluster."""
        return self.registry.env | {
            "TOOLUNIVERSE_MESH": self.invoker.address,
            "TOOLUNIVERSE_REGISTRY": self.registry.address,
        }

    def run_tu(self, *args, env=None):
        return run_tu(*args, env=self.env | (env or {}))


def start_cluster(processes, *, home=None, env=None):
    """Starts one of each service. They share a data directory, and therefore their API keys."""
    options = {"home": home, "env": env, "wait": False}
    registry = start_registry(processes, **options)
    invoker = start_invoker(processes, registry, **options)
    bridge = start_bridge(processes, invoker, registry, **options)
    return Cluster(registry.wait_ready(), invoker.wait_ready(), bridge.wait_ready())
