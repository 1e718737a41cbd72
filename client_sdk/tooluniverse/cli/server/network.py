"""Derives a process's TLS settings from its flags, and validates its ports and exposure."""

from pathlib import Path

lazy from cryptography import x509

from mesh_core.errors import ConfigError
from mesh_core.rpc.tls import TlsConfig
from mesh_core.runtime.network import is_loopback, open_listener
from tooluniverse.cli.server.flags import ServerFlags


def check_ports(host: str, ports: dict[str, int]) -> None:
    """Checks that `ports`, keyed by flag, are distinct and free. Call before imports or writes."""
    if len(set(ports.values())) < len(ports):
        raise ConfigError(f"{', '.join(ports)} must be different ports.")
    for flag, port in ports.items():
        open_listener(host, port, f"set {flag}").close()


def check_exposure(flags: ServerFlags) -> None:
    if not (is_loopback(flags.host) or flags.tls_cert or flags.allow_plaintext):
        raise ConfigError(
            f"With --host {flags.host}, API keys and results would be sent unencrypted. Pass"
            " --tls-cert and --tls-key, or --allow-plaintext if the network is secure."
        )
    if flags.mutual_tls and not (flags.tls_cert and flags.tls_ca):
        raise ConfigError("--mutual-tls requires --tls-cert, --tls-key and --tls-ca.")


def build_server_tls(flags: ServerFlags) -> TlsConfig | None:
    if not (flags.tls_cert or flags.tls_key):
        return None
    ca = flags.tls_ca if flags.mutual_tls else None
    return TlsConfig(flags.tls_cert or "", flags.tls_key or "", ca or "")


def build_local_client_tls(flags: ServerFlags) -> TlsConfig | None:
    """Returns TLS settings for local commands, whose address the certificate may not cover."""
    if not flags.tls_cert:
        return None
    certificate = x509.load_pem_x509_certificate(Path(flags.tls_cert).read_bytes())
    names = [
        str(name.value).replace("*", "any")
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    is_self_signed = certificate.issuer == certificate.subject
    ca = flags.tls_ca or (flags.tls_cert if is_self_signed else "")
    cert, key = (flags.tls_cert, flags.tls_key) if flags.mutual_tls else ("", "")
    cert, key, ca = (str(Path(path).absolute()) if path else "" for path in (cert, key, ca))
    return TlsConfig(cert, key, ca, next(iter(names), ""))


def build_client_tls(flags: ServerFlags) -> TlsConfig | None:
    paths = [path or "" for path in (flags.tls_cert, flags.tls_key, flags.tls_ca)]
    return TlsConfig(*paths) if any(paths) else TlsConfig.from_env()
