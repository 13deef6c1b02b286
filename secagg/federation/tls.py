"""The TLS keys of the coordinator and the referee. Each trusts the other's certificate alone."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from secagg.errors import ConfigError
from secagg.federation.disk_store import write_private
from secagg.federation.folder import read_file
from secagg.protocol.plan import COORDINATOR, REFEREE

KEY = "tls-key.pem"
CERTIFICATE = "tls-certificate.pem"
PEER = "tls-peer.pem"

# Tokens, which are short-lived, decide who may speak. These only keep the connection private.
_LIFETIME = timedelta(days=3650)


@dataclass(frozen=True)
class Credentials:
    key: bytes = field(repr=False)
    certificate: bytes
    peer: bytes

    @classmethod
    def read(cls, folder: Path) -> Self:
        key, certificate, peer = (read_file(folder / name) for name in (KEY, CERTIFICATE, PEER))
        try:
            serialization.load_pem_private_key(key, password=None)
            x509.load_pem_x509_certificate(certificate)
            x509.load_pem_x509_certificate(peer)
        except (ValueError, TypeError):
            raise ConfigError(f"one of {folder}/tls-*.pem is damaged") from None
        return cls(key, certificate, peer)


def introduce(coordinator: Path, referee: Path) -> None:
    write_private(
        referee / PEER, own_certificate(coordinator, COORDINATOR, x509.DNSName(COORDINATOR))
    )
    write_private(coordinator / PEER, own_certificate(referee, REFEREE, x509.DNSName(REFEREE)))


def own_certificate(folder: Path, name: str, host: x509.GeneralName) -> bytes:
    """The self-signed certificate in `folder`, which is made with its key if there is none."""
    if not (folder / CERTIFICATE).exists():
        key = ec.generate_private_key(ec.SECP256R1())  # gRPC cannot use Ed25519 certificates
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        start = datetime.now(UTC) - timedelta(days=1)
        certificate = (
            x509.CertificateBuilder(
                subject,
                subject,
                key.public_key(),
                x509.random_serial_number(),
                start,
                start + _LIFETIME,
            )
            .add_extension(x509.SubjectAlternativeName([host]), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        pkcs8 = serialization.PrivateFormat.PKCS8
        write_private(folder / KEY, key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
        write_private(folder / CERTIFICATE, certificate.public_bytes(pem))
    return read_file(folder / CERTIFICATE)
