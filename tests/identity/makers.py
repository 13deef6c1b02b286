"""Certificates with the traits of real makers', made with keys of our own."""

import inspect
from dataclasses import replace
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from secagg.identity import der
from secagg.identity.certificates import Certificate

CA = x509.BasicConstraints(ca=True, path_length=None)


def usage(*allowed):
    names = inspect.signature(x509.KeyUsage).parameters
    return x509.KeyUsage(**{name: name in allowed for name in names})


def raw(certificate):
    return certificate if isinstance(certificate, bytes) else certificate.public_bytes(Encoding.DER)


def read(*certificates):
    return [Certificate.parse(raw(each)) for each in certificates]


def reissue(
    model, signer, *, key=None, subject=None, years=(2000, 2100), put=(), drop=(), critical=True
):
    """A certificate like `model`, signed by the authority `signer`."""
    builder = x509.CertificateBuilder(
        signer.certificate.subject,
        x509.Name.from_rfc4514_string(subject) if subject else model.subject,
        key or model.public_key(),
        x509.random_serial_number(),
        *(datetime(year, 1, 1, tzinfo=UTC) for year in years),
    )
    gone = (*drop, *(type(value) for value in put))
    for extension in model.extensions:
        if not isinstance(extension.value, gone):
            builder = builder.add_extension(extension.value, extension.critical)
    for value in put:
        builder = builder.add_extension(value, critical)
    return builder.sign(signer.key, hashes.SHA256())


def subordinate(parent, subject="CN=b", key=None, **changes):
    key = key or ec.generate_private_key(ec.SECP256R1())
    certificate = reissue(
        parent.certificate, parent, key=key.public_key(), subject=subject, **changes
    )
    return replace(parent, certificate=certificate, key=key)


def with_room_below(root):
    return replace(root, certificate=reissue(root.certificate, root, put=[CA]))


def rewritten(certificate, signer, change, digest=None):
    """Return the DER with each element passed through `change`, and signed again by ECDSA."""

    def rebuilt(element):
        wraps_der = element.tag == 0x04 and element.content[:1] == b"\x30"
        wraps_der = wraps_der and len(der.first_element(element.content).raw) == len(
            element.content
        )
        if element.tag & 0x20 or wraps_der:
            inside = [rebuilt(child) for child in element.children]
            element = der.first_element(der.encode(element.tag, *inside))
        return change(element) or element.raw

    body, algorithm, _ = der.first_element(raw(certificate)).children
    signature = signer.key.sign(rebuilt(body), ec.ECDSA(digest or hashes.SHA256()))
    return der.encode(0x30, rebuilt(body), rebuilt(algorithm), der.encode(0x03, b"\0", signature))
