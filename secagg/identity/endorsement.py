"""What makes a certificate that of a TPM's endorsement key, from a maker that the issuer trusts.

The rules follow the TCG's EK Credential Profile for TPM 2.0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from secagg.errors import ConfigError, VerificationError
from secagg.identity.certificates import MAX_OFFERED, Certificate, chain_to_root
from secagg.identity.evidence import Kind

ENDORSEMENT_PURPOSE = x509.ObjectIdentifier("2.23.133.8.1")
TPM_MANUFACTURER = x509.ObjectIdentifier("2.23.133.2.1")

_RSA_EXPONENT = 65537


@dataclass(frozen=True)
class KeyKind:
    """One kind of endorsement key. A certificate omits the hash and cipher; the kind fixes them."""

    name: str
    hash: hashes.HashAlgorithm
    aes_bytes: int
    algorithm: str  # as tpm2_createek calls it
    indices: tuple[int, ...]  # where in a TPM's NV memory its certificate may be


KEY_KINDS = (
    KeyKind("RSA 2048", hashes.SHA256(), 16, "rsa", (0x01C00002, 0x01C00012)),
    KeyKind("P-256", hashes.SHA256(), 16, "ecc", (0x01C0000A, 0x01C00014)),
    KeyKind("P-384", hashes.SHA384(), 32, "ecc384", (0x01C00016,)),
    KeyKind("P-521", hashes.SHA512(), 32, "ecc521", (0x01C00018,)),
    KeyKind("RSA 3072", hashes.SHA384(), 32, "rsa3072", (0x01C0001C,)),
    KeyKind("RSA 4096", hashes.SHA384(), 32, "rsa4096", (0x01C0001E,)),
)
_CURVES = {"secp256r1": "P-256", "secp384r1": "P-384", "secp521r1": "P-521"}


@dataclass(frozen=True)
class Endorsement:
    """An endorsement key, its certificate, and the intermediates that came with that."""

    key: rsa.RSAPublicKey | ec.EllipticCurvePublicKey
    kind: KeyKind
    certificate: Certificate
    links: Sequence[Certificate]

    @classmethod
    def of(cls, certificates: Sequence[Certificate]) -> Self:
        """Raises VerificationError unless the first is fit to be an endorsement certificate."""
        certificate, *links = certificates
        if len(links) > MAX_OFFERED:
            raise VerificationError(f"it brings more than {MAX_OFFERED} intermediates")
        if fault := _other_purpose(certificate):
            raise VerificationError(f"its certificate is not for a TPM's endorsement key: {fault}")
        key = certificate.key
        if isinstance(key, rsa.RSAPublicKey | ec.EllipticCurvePublicKey):
            for kind in KEY_KINDS:
                if kind.name == _name_of_kind(key):
                    return cls(key, kind, certificate, links)
        kinds = ", ".join(kind.name for kind in KEY_KINDS)
        raise VerificationError(f"its endorsement key is not of a standard kind ({kinds})")


class Makers:
    """The authorities whose word an issuer takes that a key is inside a TPM."""

    def __init__(
        self,
        roots: Sequence[Certificate],
        emulator_roots: Sequence[Certificate] = (),
        intermediates: Sequence[Certificate] = (),
    ) -> None:
        if not roots and not emulator_roots:
            raise ConfigError("TPM evidence needs at least one endorsement root")
        for root in roots:
            # By key, because one root can have several certificates.
            if any(root.key == other.key for other in emulator_roots):
                raise ConfigError(
                    f"the root {root.name} is listed both for real TPMs and for emulators"
                )
        self._roots, self._emulator_roots = roots, emulator_roots
        self._intermediates = intermediates

    def vouch(self, endorsement: Endorsement, now: float) -> tuple[Kind, list[Certificate]]:
        """Return the kind of evidence that this TPM gives, and the chain that shows it."""
        leaf, links = endorsement.certificate, [*self._intermediates, *endorsement.links]
        chain_to = partial(chain_to_root, leaf, links, now=now, purpose=ENDORSEMENT_PURPOSE)
        try:
            chain = chain_to([*self._emulator_roots, *self._roots])
        except VerificationError as error:
            raise VerificationError(
                f"its endorsement certificate has no valid chain to a pinned root: {error}"
            ) from None
        try:  # a TPM that has a chain to both kinds gets the weaker label
            return "tpm-emulated", chain_to(self._emulator_roots)
        except VerificationError:
            return "tpm", chain


def _name_of_kind(key: rsa.RSAPublicKey | ec.EllipticCurvePublicKey) -> str | None:
    if isinstance(key, ec.EllipticCurvePublicKey):
        return _CURVES.get(key.curve.name)
    return f"RSA {key.key_size}" if key.public_numbers().e == _RSA_EXPONENT else None


def _other_purpose(certificate: Certificate) -> str:
    """A maker's root may also vouch for keys that would open any challenge, in a TPM or not."""
    usage = certificate.extension(x509.KeyUsage)
    purposes = certificate.extension(x509.ExtendedKeyUsage)
    names = certificate.extension(x509.SubjectAlternativeName)
    if certificate.is_authority:
        return "it is an authority's"
    if usage is None:
        return "it states no key usage"
    # A key that both signs and decrypts cannot be restricted, so it decrypts for anyone.
    if usage.digital_signature or usage.content_commitment or usage.key_cert_sign:
        return "its key signs"
    if not usage.key_encipherment and not usage.key_agreement:
        return "its key does not decrypt"
    if purposes is not None:
        return "" if ENDORSEMENT_PURPOSE in purposes else "it states other purposes"
    # The purpose is optional. Clouds also leave out the chip's name, but name nothing else.
    if names is None or any(
        name.get_attributes_for_oid(TPM_MANUFACTURER)
        for name in names.get_values_for_type(x509.DirectoryName)
    ):
        return ""
    return "it names something other than a TPM"
