"""The issuer's judgement of TPM evidence. It needs no TPM and starts no program.

A maker's root vouches for an endorsement key. Activating a credential shows that an attestation
key lives in the same TPM. That key's quote shows what the machine booted, and for which holder.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.decrepit.ciphers.modes import CFB
from cryptography.hazmat.primitives import constant_time, hashes, hmac
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.kbkdf import KBKDFHMAC, CounterLocation, Mode
from cryptography.x509 import verification

from secagg.crypto.hashing import derive, sha256
from secagg.errors import ConfigError, VerificationError, printable
from secagg.identity.evidence import Evidence, Kind
from secagg.identity.tpm_structures import (
    PCR_BYTES,
    Answer,
    AttestationKey,
    Attribute,
    Challenge,
    Offer,
    Quote,
    der_signature,
    sized,
    split_values,
)

ENDORSEMENT_PURPOSE = x509.ObjectIdentifier("2.23.133.8.1")
TPM_MANUFACTURER = x509.ObjectIdentifier("2.23.133.2.1")

_RSA_2048 = (2048, 65537)  # the size and exponent of the standard endorsement key
_STATIC_PCRS = range(16)  # the others can be reset while the machine runs
_NEEDED_ATTRIBUTES = {
    Attribute.RESTRICTED: "is not restricted, so it would sign a forged quote",
    Attribute.SIGN: "is not a signing key",
    Attribute.FIXED_TPM: "is not fixed to its TPM",
    Attribute.FIXED_PARENT: "is not fixed to its parent",
    Attribute.SENSITIVE_DATA_ORIGIN: "was not generated inside its TPM",
}


class TpmAppraiser:
    """Checks a TPM's evidence against pinned roots and reference values.

    `pcrs` gives, for each PCR of the SHA-256 bank that matters, the values that it may hold.
    """

    def __init__(
        self,
        roots: Sequence[x509.Certificate],
        emulator_roots: Sequence[x509.Certificate],
        intermediates: Sequence[x509.Certificate],
        pcrs: Mapping[int, Sequence[bytes]],
        chips: Sequence[x509.Certificate] = (),
    ) -> None:
        self._chips = [chip.public_key() for chip in chips]  # if any are given, no other will do
        _require_roots(roots, emulator_roots)
        _require_references(pcrs)
        self.pcrs = {pcr: tuple(pcrs[pcr]) for pcr in sorted(pcrs)}
        self._intermediates = list(intermediates)
        # Emulators come first, so that a chain which reaches both kinds gets the weaker label.
        kinds: dict[Kind, Sequence[x509.Certificate]] = {
            "tpm-emulated": emulator_roots,
            "tpm": roots,
        }
        self._stores = {kind: verification.Store(list(of)) for kind, of in kinds.items() if of}

    def challenge(self, offer: bytes, secret: bytes) -> bytes:
        """The chain waits for `appraise`, which knows the time. A challenge grants nothing."""
        offered = Offer.parse(offer)
        _, endorsement_key = _endorsement(offered.certificate)
        name = _attestation_key(offered.attestation_key).name
        return _make_credential(endorsement_key, name, _credential(secret, offer)).encode()

    def appraise(
        self, offer: bytes, evidence: bytes, binding: bytes, secret: bytes, now: float
    ) -> Evidence:
        offered, answer = Offer.parse(offer), Answer.parse(evidence)
        certificate, endorsement_key = _endorsement(offered.certificate)
        if self._chips and endorsement_key not in self._chips:
            raise VerificationError("its TPM is not one of those listed for it")
        kind = self._kind_of_root(certificate, now)
        key = _attestation_key(offered.attestation_key)
        if not constant_time.bytes_eq(answer.credential, _credential(secret, offer)):
            raise VerificationError(
                "its evidence does not answer this challenge, so nothing shows that its "
                "attestation key is in the endorsed TPM"
            )
        quote = _signed_quote(key, answer)
        if quote.qualifying_data != binding:
            raise VerificationError("its quote was made for another nonce or another key")
        self._require_reference_values(quote, answer.values)
        return Evidence(kind, f"pcrs {_listed(quote.pcrs)} sha256:{quote.digest.hex()}")

    def _kind_of_root(self, certificate: x509.Certificate, now: float) -> Kind:
        # The web's rules for extensions do not fit: an endorsement key is no TLS client.
        anything = verification.ExtensionPolicy.permit_all()
        either = verification.Criticality.AGNOSTIC
        authority = anything.require_present(x509.BasicConstraints, either, None)
        authority = authority.may_be_present(x509.KeyUsage, either, _require_signs_certificates)
        builder = verification.PolicyBuilder().time(datetime.fromtimestamp(now, UTC))
        builder = builder.extension_policies(ca_policy=authority, ee_policy=anything)
        reasons = []
        with _reading_certificate():
            for kind, store in self._stores.items():
                verifier = builder.store(store).build_client_verifier()
                try:
                    verifier.verify(certificate, self._intermediates)
                except verification.VerificationError as error:
                    reasons.append(str(error).partition(" (encountered")[0].rpartition(": ")[2])
                else:
                    return kind
            issuer = certificate.issuer.rfc4514_string()
        detail = printable(f"{'; '.join(dict.fromkeys(reasons))}; issued by {issuer}")
        raise VerificationError(
            f"its endorsement certificate has no valid chain to a pinned root ({detail})"
        )

    def _require_reference_values(self, quote: Quote, values: bytes) -> None:
        if quote.pcrs != tuple(self.pcrs):
            raise VerificationError(f"its quote is not of exactly PCRs {_listed(tuple(self.pcrs))}")
        if quote.digest != sha256(values):
            raise VerificationError("its quote does not cover the PCR values that it sent")
        for pcr, value in split_values(tuple(self.pcrs), values).items():
            if value not in self.pcrs[pcr]:
                raise VerificationError(f"its PCR {pcr} is {value.hex()}, which is not allowed")


def _require_roots(
    roots: Sequence[x509.Certificate], emulator_roots: Sequence[x509.Certificate]
) -> None:
    if not roots and not emulator_roots:
        raise ConfigError("TPM evidence needs at least one endorsement root")
    for root in roots:
        # By key, because one root can have several certificates.
        if any(root.public_key() == other.public_key() for other in emulator_roots):
            name = printable(root.subject.rfc4514_string())
            raise ConfigError(f"the root {name} is listed both for real TPMs and for emulators")


def _require_references(pcrs: Mapping[int, Sequence[bytes]]) -> None:
    if not pcrs:
        raise ConfigError("TPM evidence needs the allowed values of at least one PCR")
    for pcr, allowed in pcrs.items():
        if pcr not in _STATIC_PCRS:
            raise ConfigError(f"PCR {pcr} proves nothing: only 0 to 15 need a reboot to be reset")
        if not allowed or any(len(value) != PCR_BYTES for value in allowed):
            raise ConfigError(f"PCR {pcr} needs one or more allowed values of {PCR_BYTES} bytes")


def _require_signs_certificates(
    _policy: verification.Policy, _authority: x509.Certificate, usage: x509.KeyUsage | None
) -> None:
    if usage is not None and not usage.key_cert_sign:
        raise ValueError("an authority's key may not sign certificates")


@contextmanager
def _reading_certificate() -> Iterator[None]:
    # A certificate's fields are parsed when they are first read, and fail in many ways.
    try:
        yield
    except (
        ValueError,
        TypeError,
        UnsupportedAlgorithm,
        x509.InvalidVersion,
        x509.DuplicateExtension,
        x509.UnsupportedGeneralNameType,
    ):
        raise VerificationError("its endorsement certificate is malformed") from None


def _endorsement(der: bytes) -> tuple[x509.Certificate, rsa.RSAPublicKey]:
    with _reading_certificate():
        certificate = x509.load_der_x509_certificate(der)
        key = certificate.public_key()
        # A maker's root may also vouch for keys that are in no TPM and would open any challenge.
        if not _is_for_endorsement([extension.value for extension in certificate.extensions]):
            raise VerificationError("its certificate is not for a TPM's endorsement key")
    if not isinstance(key, rsa.RSAPublicKey) or (key.key_size, key.public_numbers().e) != _RSA_2048:
        raise VerificationError("its endorsement key is not a standard RSA 2048 key")
    return certificate, key


def _is_for_endorsement(extensions: list[x509.ExtensionType]) -> bool:
    if any(isinstance(each, x509.BasicConstraints) and each.ca for each in extensions):
        return False
    if not any(isinstance(each, x509.KeyUsage) and each.key_encipherment for each in extensions):
        return False
    for each in extensions:
        if isinstance(each, x509.ExtendedKeyUsage):
            return ENDORSEMENT_PURPOSE in each
    # Stating the purpose is optional for makers, and naming the chip is not.
    return any(
        name.get_attributes_for_oid(TPM_MANUFACTURER)
        for each in extensions
        if isinstance(each, x509.SubjectAlternativeName)
        for name in each.get_values_for_type(x509.DirectoryName)
    )


def _attestation_key(area: bytes) -> AttestationKey:
    key = AttestationKey.parse(area)
    for attribute, fault in _NEEDED_ATTRIBUTES.items():
        if attribute not in key.attributes:
            raise VerificationError(f"its attestation key {fault}")
    if Attribute.DECRYPT in key.attributes:
        raise VerificationError("its attestation key can also decrypt")
    return key


def _credential(secret: bytes, offer: bytes) -> bytes:
    # Tied to the offer, so that what one TPM opened cannot vouch for another offer's keys.
    return derive(secret, "tpm credential", offer)


def _make_credential(endorsement: rsa.RSAPublicKey, name: bytes, credential: bytes) -> Challenge:
    """TPM2_MakeCredential. The TPM opens it only while it also holds the key called `name`."""
    seed = secrets.token_bytes(32)
    oaep = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), b"IDENTITY\0")
    # The specification fixes the zero IV. Each seed, and so each key, is used once.
    cipher = Cipher(algorithms.AES(_kdfa(seed, b"STORAGE", name, 16)), CFB(bytes(16))).encryptor()
    encrypted = cipher.update(sized(credential)) + cipher.finalize()
    mac = hmac.HMAC(_kdfa(seed, b"INTEGRITY", b"", 32), hashes.SHA256())
    mac.update(encrypted + name)
    try:
        encrypted_seed = endorsement.encrypt(seed, oaep)
    except ValueError:  # an even modulus loads, and fails only here
        raise VerificationError("its endorsement key is not a valid RSA key") from None
    return Challenge(sized(mac.finalize()) + encrypted, encrypted_seed)


def _kdfa(seed: bytes, label: bytes, context: bytes, length: int) -> bytes:
    return KBKDFHMAC(
        hashes.SHA256(),
        Mode.CounterMode,
        length,
        rlen=4,
        llen=4,
        location=CounterLocation.BeforeFixed,
        label=label,
        context=context,
        fixed=None,
    ).derive(seed)


def _signed_quote(key: AttestationKey, answer: Answer) -> Quote:
    try:
        key.public.verify(der_signature(answer.signature), answer.quote, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        raise VerificationError("its quote was not signed by its attestation key") from None
    return Quote.parse(answer.quote)


def _listed(pcrs: tuple[int, ...]) -> str:
    return ",".join(str(pcr) for pcr in pcrs)
