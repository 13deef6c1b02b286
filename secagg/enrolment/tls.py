"""The keys that guard connections. By default a party trusts its one peer's certificate alone."""

import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from secagg.errors import ConfigError
from secagg.storage.disk import write_private
from secagg.storage.party_folder import read_file

KEY = "tls-key.pem"
CERTIFICATE = "tls-certificate.pem"
PEER = "tls-peer.pem"
ISSUER = "issuer"
ISSUER_CERTIFICATE = "tls-issuer.pem"
NODE_KEY = "node-key.pem"
NODE_KEY_HEADER = "flwr-public-key"
BAD_CERTIFICATE = "CERTIFICATE_VERIFY_FAILED"  # in OpenSSL's error

# Tokens, which are short-lived, decide who may speak. These only keep the connection private.
_LIFETIME = timedelta(days=3650)
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Credentials:
    """A party's TLS key and certificate, and the one certificate that it trusts."""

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
            raise ConfigError(f"one of {folder}/tls-*.pem is damaged or was revoked") from None
        return cls(key, certificate, peer)


def serving(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask for one
    except OSError:
        raise ConfigError(
            f"cannot serve with {certificate} and {key}: they must be readable PEM files that "
            "belong together, and the key must have no password"
        ) from None
    return context


def trusting(certificates: str, *, by_name: bool) -> ssl.SSLContext:
    """Return a client's context. With no certificates, it goes by the system's authorities."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = by_name
    if by_name and not certificates:
        context.load_default_certs()
    else:
        context.load_verify_locations(cadata=certificates)
    return context


def pinning(folder: Path) -> ssl.SSLContext:
    """Return a context that accepts only the peer's certificate, at whichever host it is."""
    try:
        return trusting(read_file(folder / PEER).decode(), by_name=False)
    except (ssl.SSLError, ValueError, TypeError):
        raise ConfigError(
            f"{folder / PEER} is damaged or was revoked: accept the latest bulletins"
        ) from None


def own_node_key(folder: Path) -> bytes:
    """Return the public key by which the SuperLink admits a node, making one if there is none."""
    _settle_key(folder / NODE_KEY, ec.SECP384R1())
    return public_pem(folder)


def public_pem(folder: Path) -> bytes:
    public = read_key(folder / NODE_KEY).public_key()
    return public.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(read_file(path), password=None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ConfigError(f"{path} is damaged")
    return key


def _settle_key(path: Path, curve: ec.EllipticCurve) -> ec.EllipticCurvePrivateKey:
    if not path.exists():
        key, pkcs8 = ec.generate_private_key(curve), serialization.PrivateFormat.PKCS8
        write_private(path, key.private_bytes(_PEM, pkcs8, serialization.NoEncryption()))
    return read_key(path)


def own_certificate(folder: Path, name: str) -> bytes:
    """Return the self-signed certificate in `folder`, making it and its key if there is none."""
    if not (folder / CERTIFICATE).exists():
        key = _settle_key(folder / KEY, ec.SECP256R1())  # gRPC cannot use Ed25519 certificates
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
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .sign(key, hashes.SHA256())
        )
        write_private(folder / CERTIFICATE, certificate.public_bytes(_PEM))
    return read_file(folder / CERTIFICATE)
