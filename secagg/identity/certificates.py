"""Makers' and vendors' certificates, and the search for a chain from one to a pinned root.

`cryptography` has a verifier of chains, but it takes only strict DER, which real TPMs do not hold.
So the path is checked here, by RFC 5280's rules, and each signature by `cryptography`.
"""

import re
from base64 import b64decode
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, ExtensionOID

from secagg.errors import VerificationError, printable
from secagg.identity import der
from secagg.identity.tokens import date

MAX_OFFERED = 8  # certificates from a stranger; the search may try each against each other
MIN_RSA_BITS = 2048

_PEM = re.compile(rb"-----BEGIN (?:X509 |TRUSTED )?CERTIFICATE-----([^-]*)-----END ")
_ANY_PURPOSE = ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE
_HASHES = (hashes.SHA256, hashes.SHA384, hashes.SHA512)
_CURVES = (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)
# These may be critical. No policy is asked for, so any policy will do.
_UNDERSTOOD = {
    ExtensionOID.BASIC_CONSTRAINTS,
    ExtensionOID.KEY_USAGE,
    ExtensionOID.EXTENDED_KEY_USAGE,
    ExtensionOID.SUBJECT_ALTERNATIVE_NAME,
    ExtensionOID.CERTIFICATE_POLICIES,
    ExtensionOID.SUBJECT_DIRECTORY_ATTRIBUTES,
}
# These narrow what an authority may sign even if they are not critical, and are not evaluated.
_NARROWING = {ExtensionOID.NAME_CONSTRAINTS, ExtensionOID.POLICY_CONSTRAINTS}

_Value = TypeVar("_Value", bound=x509.ExtensionType)


@dataclass(frozen=True, eq=False)
class Certificate:
    """An X.509 certificate, read even if its maker's encoding is not strict DER."""

    raw: bytes
    key: CertificatePublicKeyTypes
    subject: x509.Name
    issuer: x509.Name
    _values: Mapping[type[x509.ExtensionType], x509.ExtensionType]
    _fields: x509.Certificate
    _copy: der.StrictCopy

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read the DER that `data` starts with. Raises VerificationError if it is malformed."""
        with _reading():
            element = der.first_element(data)
            copy = der.strict_copy(element)
            fields = x509.load_der_x509_certificate(copy.der)
            values = {type(each.value): each.value for each in fields.extensions}
            key = fields.public_key()
            return cls(element.raw, key, fields.subject, fields.issuer, values, fields, copy)

    @property
    def name(self) -> str:
        return _short(self.subject) if self.subject else "the certificate"

    @property
    def expires(self) -> int:
        return int(self._fields.not_valid_after_utc.timestamp())

    @property
    def is_authority(self) -> bool:
        return (constraints := self.extension(x509.BasicConstraints)) is not None and constraints.ca

    def extension(self, kind: type[_Value]) -> _Value | None:
        return value if isinstance(value := self._values.get(kind), kind) else None

    def require_usable(self, now: float) -> None:
        if now < (starts := int(self._fields.not_valid_before_utc.timestamp())):
            raise VerificationError(f"{self.name} is not valid until {date(starts)}")
        if now > self.expires:
            raise VerificationError(f"{self.name} expired at {date(self.expires)}")
        for oid, critical in self._copy.extensions.items():
            if oid in _NARROWING or (critical and oid not in _UNDERSTOOD):
                raise VerificationError(
                    f"{self.name} depends on the unsupported extension {oid.dotted_string}"
                )

    def require_signed_by(self, authority: "Certificate") -> None:
        key, signature, signed = authority.key, self._fields.signature, self._copy.signed
        try:
            digest = self._fields.signature_hash_algorithm
            scheme = self._fields.signature_algorithm_parameters
            if not isinstance(digest, _HASHES):
                raise UnsupportedAlgorithm("")
            if isinstance(key, rsa.RSAPublicKey) and isinstance(scheme, padding.AsymmetricPadding):
                key.verify(signature, signed, scheme, digest)
            elif isinstance(key, ec.EllipticCurvePublicKey) and isinstance(scheme, ec.ECDSA):
                key.verify(signature, signed, scheme)
            else:
                raise InvalidSignature
        except UnsupportedAlgorithm:
            raise VerificationError(
                f"{self.name} is not signed by RSA or ECDSA with SHA-256, SHA-384 or SHA-512"
            ) from None
        except (InvalidSignature, ValueError, OverflowError):
            raise VerificationError(
                f"{self.name} was not signed by the key of {authority.name}"
            ) from None


def read_certificates(stored: bytes) -> list[Certificate]:
    """Return those in PEM text, or in DER one after another. Raises VerificationError for none.

    What follows the last is passed over: an NV index is often larger than what is in it.
    """
    if stored[:1] == bytes([der.SEQUENCE]) and not stored[1:2].isascii():
        found = []
        while stored[:1] == bytes([der.SEQUENCE]):
            found.append(Certificate.parse(stored))
            stored = stored[len(found[-1].raw) :]
        return found
    if not (blocks := _PEM.findall(stored)):
        raise VerificationError("it holds no certificate in DER or PEM")
    with _reading():
        return [Certificate.parse(b64decode(block)) for block in blocks]


def chain_to_root(
    leaf: Certificate,
    links: Sequence[Certificate],
    roots: Sequence[Certificate],
    now: float,
    purpose: x509.ObjectIdentifier = _ANY_PURPOSE,
) -> list[Certificate]:
    """Return a shortest valid chain from `leaf` to one of `roots`, through any of `links`.

    A link that states its purposes must state `purpose`, or that it serves any.
    Raises VerificationError with the fault of the chain that came furthest.
    """
    leaf.require_usable(now)
    chains, reached = deque([[leaf]]), {leaf.raw}
    while chains:
        chain = chains.popleft()
        last = chain[-1]
        fault = f"{last.name} was issued by {_short(last.issuer)}, whose certificate is missing"
        if last.subject == last.issuer:
            fault = f"{last.name} is not a pinned root"
        for authority in (*roots, *links):
            pinned = authority in roots
            if authority.subject != last.issuer or (authority.raw in reached and not pinned):
                continue
            try:
                last.require_signed_by(authority)
                _require_authority(authority, len(chain) - 1, now)
                if not pinned:
                    _require_purpose(authority, purpose)
            except VerificationError as error:
                fault = str(error)
                continue
            if pinned:
                return [*chain, authority]
            reached.add(authority.raw)
            chains.append([*chain, authority])
    raise VerificationError(fault)


def _require_authority(authority: Certificate, below: int, now: float) -> None:
    """`below` counts the authorities between this one and the leaf."""
    authority.require_usable(now)
    name, key = authority.name, authority.key
    constraints = authority.extension(x509.BasicConstraints)
    if constraints is None or not constraints.ca:
        raise VerificationError(f"{name} is not an authority")
    if constraints.path_length is not None and below > constraints.path_length:
        raise VerificationError(f"{name} allows {constraints.path_length} authorities below it")
    if (usage := authority.extension(x509.KeyUsage)) and not usage.key_cert_sign:
        raise VerificationError(f"{name} may not sign certificates")
    if (isinstance(key, rsa.RSAPublicKey) and key.key_size < MIN_RSA_BITS) or (
        isinstance(key, ec.EllipticCurvePublicKey) and not isinstance(key.curve, _CURVES)
    ):
        raise VerificationError(
            f"{name} has neither {MIN_RSA_BITS} bits of RSA nor a key on P-256, P-384 or P-521"
        )


def _require_purpose(link: Certificate, purpose: x509.ObjectIdentifier) -> None:
    stated = link.extension(x509.ExtendedKeyUsage)
    if stated is not None and {purpose, _ANY_PURPOSE}.isdisjoint(stated):
        raise VerificationError(f"{link.name} is an authority for other purposes")


def _short(name: x509.Name) -> str:
    # Intel gives all its authorities one common name, and tells them apart by their unit.
    oids = (x509.NameOID.COMMON_NAME, x509.NameOID.ORGANIZATIONAL_UNIT_NAME)
    parts = [str(each.value) for oid in oids for each in name.get_attributes_for_oid(oid)]
    return f'"{printable(", ".join(parts) or name.rfc4514_string())[:120]}"'


@contextmanager
def _reading() -> Iterator[None]:
    # A certificate's fields are parsed when they are first read, and fail in many ways.
    try:
        yield
    except UnsupportedAlgorithm:
        raise VerificationError("a certificate's key is of an unsupported kind") from None
    except (
        ValueError,
        TypeError,
        KeyError,
        x509.InvalidVersion,
        x509.UnsupportedGeneralNameType,
    ) as error:
        raise VerificationError(
            f"a certificate is malformed ({printable(str(error))[:160]})"
        ) from None
