"""The issuer's judgement of TPM evidence. It needs no TPM and starts no program.

A maker's root vouches for an endorsement key. Activating a credential shows that an attestation
key lives in the same TPM. That key's quote shows what the machine booted, and for which holder.
"""

from collections.abc import Mapping, Sequence

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import constant_time, hashes
from cryptography.hazmat.primitives.asymmetric import ec

from secagg.crypto.hashing import derive, sha256
from secagg.errors import ConfigError, VerificationError
from secagg.identity.certificates import Certificate, read_certificates
from secagg.identity.endorsement import Endorsement, Makers
from secagg.identity.evidence import Evidence
from secagg.identity.tpm_credential import make_credential
from secagg.identity.tpm_structures import (
    PCR_BYTES,
    Answer,
    AttestationKey,
    Attribute,
    Offer,
    Quote,
    der_signature,
    split_values,
)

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
        self, makers: Makers, pcrs: Mapping[int, Sequence[bytes]], chips: Sequence[Certificate] = ()
    ) -> None:
        _require_references(pcrs)
        self.pcrs = {pcr: tuple(pcrs[pcr]) for pcr in sorted(pcrs)}
        self._makers = makers
        self._chips = [chip.key for chip in chips]  # if any are given, no other will do

    def challenge(self, offer: bytes, secret: bytes) -> bytes:
        """The chain waits for `appraise`, which knows the time. A challenge grants nothing."""
        offered = Offer.parse(offer)
        endorsement = _endorsement(offered)
        name = _attestation_key(offered.attestation_key).name
        return make_credential(endorsement, name, _credential(secret, offer)).encode()

    def appraise(
        self, offer: bytes, evidence: bytes, binding: bytes, secret: bytes, now: float
    ) -> Evidence:
        offered, answer = Offer.parse(offer), Answer.parse(evidence)
        endorsement = _endorsement(offered)
        if self._chips and endorsement.key not in self._chips:
            raise VerificationError("its TPM is not one of those listed for it")
        kind, _ = self._makers.vouch(endorsement, now)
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

    def _require_reference_values(self, quote: Quote, values: bytes) -> None:
        if quote.pcrs != tuple(self.pcrs):
            raise VerificationError(f"its quote is not of exactly PCRs {_listed(tuple(self.pcrs))}")
        if quote.digest != sha256(values):
            raise VerificationError("its quote does not cover the PCR values that it sent")
        for pcr, value in split_values(tuple(self.pcrs), values).items():
            if value not in self.pcrs[pcr]:
                raise VerificationError(f"its PCR {pcr} is {value.hex()}, which is not allowed")


def _require_references(pcrs: Mapping[int, Sequence[bytes]]) -> None:
    if not pcrs:
        raise ConfigError("TPM evidence needs the allowed values of at least one PCR")
    for pcr, allowed in pcrs.items():
        if pcr not in _STATIC_PCRS:
            raise ConfigError(f"PCR {pcr} proves nothing: only 0 to 15 need a reboot to be reset")
        if not allowed or any(len(value) != PCR_BYTES for value in allowed):
            raise ConfigError(f"PCR {pcr} needs one or more allowed values of {PCR_BYTES} bytes")


def _endorsement(offered: Offer) -> Endorsement:
    try:
        certificates = read_certificates(offered.certificate)
    except VerificationError as error:
        raise VerificationError(f"its endorsement certificate cannot be read: {error}") from None
    return Endorsement.of(certificates)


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


def _signed_quote(key: AttestationKey, answer: Answer) -> Quote:
    try:
        key.public.verify(der_signature(answer.signature), answer.quote, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        raise VerificationError("its quote was not signed by its attestation key") from None
    return Quote.parse(answer.quote)


def _listed(pcrs: tuple[int, ...]) -> str:
    return ",".join(str(pcr) for pcr in pcrs)
