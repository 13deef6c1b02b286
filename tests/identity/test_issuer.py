"""Evidence can be neither replayed nor lent, whatever its kind."""

from dataclasses import replace

import pytest

from secagg.crypto.signing import SigningKey
from secagg.errors import VerificationError
from secagg.identity.evidence import (
    MAX_EVIDENCE_BYTES,
    SoftwareAppraiser,
    SoftwareAttester,
    software_evidence,
)
from secagg.identity.issuer import NONCE_SECONDS, Answer, Applicant, Examiner, sign_evidence
from secagg.identity.tokens import Subject

KEY, OTHER = SigningKey.generate(), SigningKey.generate()
EAST = Applicant(Subject("east", "site", "east"), KEY.public, "a federation")
APPRAISER = SoftwareAppraiser([software_evidence().measurement])
NOW = 1_000_000


def answer(examiner, key=KEY, bound_to=EAST, offer=b""):
    nonce, challenge = examiner.challenge(EAST, APPRAISER, offer, NOW)
    evidence = SoftwareAttester().attest(bound_to.binding(nonce), challenge)
    return Answer(offer, nonce, evidence, sign_evidence(key, EAST.binding(nonce), evidence))


def test_a_nonce_works_once_and_a_stranger_cannot_use_it_up():
    examiner = Examiner()
    given = answer(examiner)
    with pytest.raises(VerificationError, match="signature"):
        examiner.appraise(EAST, APPRAISER, replace(given, signature=b""), NOW)
    assert examiner.appraise(EAST, APPRAISER, given, NOW) == software_evidence()
    with pytest.raises(VerificationError, match="has been used"):
        examiner.appraise(EAST, APPRAISER, given, NOW)


SPOILT = {
    "from before a restart": (lambda examiner: answer(Examiner()), "was not given to it"),
    "with another offer": (
        lambda examiner: replace(answer(examiner), offer=b"x"),
        "for this offer",
    ),
    "signed by another": (lambda examiner: answer(examiner, key=OTHER), "signature"),
    "lent by another key": (
        lambda e: answer(e, bound_to=replace(EAST, key=OTHER.public)),
        "another nonce or key",
    ),
    "of another federation": (
        lambda e: answer(e, bound_to=replace(EAST, audience="b")),
        "another nonce or key",
    ),
    "with a huge offer": (
        lambda e: answer(e, offer=bytes(MAX_EVIDENCE_BYTES + 1)),
        "offer is longer",
    ),
    "that is huge": (
        lambda e: replace(answer(e), evidence=bytes(MAX_EVIDENCE_BYTES + 1)),
        "evidence is longer",
    ),
}


@pytest.mark.parametrize("which", SPOILT)
def test_evidence_is_refused(which):
    examiner, (spoil, cause) = Examiner(), SPOILT[which]
    with pytest.raises(VerificationError, match=cause):
        examiner.appraise(EAST, APPRAISER, spoil(examiner), NOW)


def test_a_nonce_expires():
    examiner = Examiner()
    with pytest.raises(VerificationError, match="s old"):
        examiner.appraise(EAST, APPRAISER, answer(examiner), NOW + NONCE_SECONDS)
