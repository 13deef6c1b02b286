"""The verifier of RFC 9334: it sets a challenge, and appraises the evidence that answers it."""

import hmac
import secrets
import threading
from dataclasses import dataclass

from secagg.crypto.hashing import SEED_BYTES, derive, digest
from secagg.crypto.signing import SigningKey, VerifyingKey
from secagg.errors import VerificationError
from secagg.identity.evidence import MAX_EVIDENCE_BYTES, Appraiser, Evidence
from secagg.identity.tokens import Subject, issue_token

NONCE_SECONDS = 300

_LABEL = "evidence"
_TIME_BYTES = 8
_STAMP_BYTES = _TIME_BYTES + 16


@dataclass(frozen=True)
class Applicant:
    """Whom a token would name, with which key, and for which federation."""

    subject: Subject
    key: VerifyingKey
    audience: str

    def binding(self, nonce: bytes) -> bytes:
        """Return the bytes that make evidence useless at another time, or to another holder."""
        return digest(_LABEL, nonce, self.key.raw, self.subject.uri, self.audience)

    def token(self, root: SigningKey, evidence: Evidence, now: float, lifetime: float) -> str:
        """Return a fresh token for this applicant, signed by its organisation's root."""
        return issue_token(
            root, self.subject, self.key, self.audience, evidence, now=now, lifetime=lifetime
        )


def sign_evidence(key: SigningKey, binding: bytes, evidence: bytes) -> bytes:
    return key.sign(_LABEL, binding + evidence)


class Examiner:
    """Sets challenges and checks the answers, for an issuer.

    It stores nothing for a challenge, so a stranger who asks for many displaces nobody's.
    """

    def __init__(self) -> None:
        self._key = secrets.token_bytes(SEED_BYTES)  # so no nonce outlives the list of used ones
        self._used: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def challenge(
        self, applicant: Applicant, appraiser: Appraiser, offer: bytes, now: float
    ) -> tuple[bytes, bytes]:
        """Return a nonce, and whatever this kind of evidence needs with it."""
        _require_size("offer", offer)
        stamp = int(now).to_bytes(_TIME_BYTES) + secrets.token_bytes(_STAMP_BYTES - _TIME_BYTES)
        nonce = stamp + self._derived("nonce", stamp, applicant, offer)
        return nonce, appraiser.challenge(
            offer, self._derived("credential", stamp, applicant, offer)
        )

    def appraise(
        self, applicant: Applicant, appraiser: Appraiser, answer: "Answer", now: float
    ) -> Evidence:
        _require_size("offer", answer.offer)
        _require_size("evidence", answer.evidence)
        stamp, tag = answer.nonce[:_STAMP_BYTES], answer.nonce[_STAMP_BYTES:]
        if not hmac.compare_digest(tag, self._derived("nonce", stamp, applicant, answer.offer)):
            raise VerificationError("its nonce was not given to it, for this offer")
        binding = applicant.binding(answer.nonce)
        applicant.key.verify(answer.signature, _LABEL, binding + answer.evidence)
        self._use(stamp, now)
        secret = self._derived("credential", stamp, applicant, answer.offer)
        return appraiser.appraise(answer.offer, answer.evidence, binding, secret, now)

    def _use(self, stamp: bytes, now: float) -> None:
        expires = int.from_bytes(stamp[:_TIME_BYTES]) + NONCE_SECONDS
        if expires <= now:
            raise VerificationError(f"its nonce is more than {NONCE_SECONDS} s old")
        with self._lock:
            # Kept well past their end, in case the clock is set back.
            self._used = {each: end for each, end in self._used.items() if end + 3600 > now}
            if stamp in self._used:
                raise VerificationError("its nonce has been used")
            self._used[stamp] = expires

    def _derived(self, label: str, stamp: bytes, applicant: Applicant, offer: bytes) -> bytes:
        return derive(self._key, label, applicant.binding(stamp), digest("offer", offer))


@dataclass(frozen=True)
class Answer:
    """What an applicant sends back to the issuer's challenge."""

    offer: bytes
    nonce: bytes
    evidence: bytes
    signature: bytes


def _require_size(what: str, data: bytes) -> None:
    if len(data) > MAX_EVIDENCE_BYTES:
        raise VerificationError(f"its {what} is longer than {MAX_EVIDENCE_BYTES} bytes")
