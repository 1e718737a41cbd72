"""Certificates from a `trustme` CA, in the file layout of a Kubernetes TLS Secret."""


def write_identity(directory, ca, *names):
    """Writes a certificate for `names`, and returns the environment variables for its files."""
    directory.mkdir(parents=True)
    certificate = ca.issue_cert(*names)
    files = {
        "CERT": ("tls.crt", certificate.cert_chain_pems[0]),
        "KEY": ("tls.key", certificate.private_key_pem),
        "CA": ("ca.crt", ca.cert_pem),
    }
    for name, pem in files.values():
        pem.write_to_path(directory / name)
    return {
        f"TOOLUNIVERSE_TLS_{suffix}": str(directory / name) for suffix, (name, _) in files.items()
    }
