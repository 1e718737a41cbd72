"""TLS settings for gRPC. Imports `grpc` and `ssl` lazily."""

from dataclasses import dataclass
from pathlib import Path
lazy import ssl

lazy import grpc

from mesh_core.errors import ConfigError
from mesh_core.settings import Setting

_ENV_VARIABLES = (Setting.TLS_CERT, Setting.TLS_KEY, Setting.TLS_CA, Setting.TLS_SERVER_NAME)


@dataclass(frozen=True, slots=True)
class TlsConfig:
    """Paths of PEM files.

    A server needs `cert` and `key`; with `ca` it also requires a client certificate signed by it. A
    client trusts `ca`, or else the public CAs, and presents `cert` if it is set.
    """

    cert: str = ""
    key: str = ""
    ca: str = ""
    # The name that a client expects in the certificate, if it differs from the address's host.
    server_name: str = ""

    @classmethod
    def from_env(cls) -> TlsConfig | None:
        """Reads a client's settings. `TOOLUNIVERSE_TLS=1` enables TLS without any file."""
        values = [setting.read() for setting in _ENV_VARIABLES]
        return cls(*values) if Setting.TLS.read_boolean(default=False) or any(values) else None

    def build_server_credentials(self) -> grpc.ServerCredentials:
        cert, key, ca = self._read_files()
        if not (cert and key):
            raise ConfigError("A TLS server requires a certificate and its private key.")
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=bool(ca))

    def build_channel_credentials(self) -> grpc.ChannelCredentials:
        cert, key, ca = self._read_files()
        return grpc.ssl_channel_credentials(ca, key, cert)

    def _read_files(self) -> list[bytes | None]:
        """Validates the files with `ssl`, since gRPC does not report which one is invalid."""
        if bool(self.cert) != bool(self.key):
            raise ConfigError("Only one of the TLS certificate and private key is set. Set both.")
        try:
            contents = [Path(p).read_bytes() if p else None for p in (self.cert, self.key, self.ca)]
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError:
            expected = "a PEM certificate and its unencrypted key"
            raise ConfigError(f"{self.cert} and {self.key} must be {expected}.") from None
        try:
            if self.ca:
                context.load_verify_locations(self.ca)
        except ssl.SSLError:
            raise ConfigError(f"{self.ca} must contain PEM certificates.") from None
        return contents
