"""Fuzz the appraiser of TPM evidence, starting from what an emulated TPM really sent.

    pip install atheris
    PYTHONPATH=. python fuzz/quotes.py -max_total_time=60

An input's first byte picks the part that the rest replaces. A finding is any error other than a
VerificationError, or an accepted part that the TPM did not produce.
"""

import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["secagg"]):
    from secagg.errors import VerificationError
    from secagg.identity.certificates import read_certificates
    from secagg.identity.endorsement import Makers
    from secagg.identity.tpm_appraiser import TpmAppraiser
    from secagg.identity.tpm_attester import TpmAttester
    from secagg.identity.tpm_emulator import Authority, emulated_tpm
    from secagg.identity.tpm_structures import Answer, Challenge, Offer, Quote

BINDING, SECRET = b"b" * 32, b"s" * 32
PCRS = (0, 7)


def targets(folder: Path) -> list[tuple[bytes, Callable[[bytes], object]]]:
    """Pairs of a valid part and the function that tries something else in its place."""
    authority = Authority.create(folder)
    with emulated_tpm(folder / "tpm", authority) as tpm:
        references = {pcr: [value] for pcr, value in tpm.read(PCRS).items()}
        makers = Makers(read_certificates(authority.path.read_bytes()))
        appraiser = TpmAppraiser(makers, references)
        attester = TpmAttester(tpm.tcti, PCRS)
        offer = attester.offer()
        challenge = appraiser.challenge(offer, SECRET)
        evidence = attester.attest(BINDING, challenge)
    offered, answer = Offer.parse(offer), Answer.parse(evidence)

    def try_offer(data: bytes) -> None:
        with suppress(VerificationError):
            appraiser.challenge(data, SECRET)
        appraiser.appraise(data, evidence, BINDING, SECRET, time.time())
        if data != offer:
            raise AssertionError("a changed offer was accepted")

    def try_evidence(data: bytes) -> None:
        appraiser.appraise(offer, data, BINDING, SECRET, time.time())
        # A signature has several valid encodings. What it covers has one.
        if replace(Answer.parse(data), signature=answer.signature) != answer:
            raise AssertionError("changed evidence was accepted")

    return [
        (offer, try_offer),
        (offered.certificate, lambda data: try_offer(replace(offered, certificate=data).encode())),
        (
            offered.attestation_key,
            lambda data: try_offer(Offer(offered.certificate, data).encode()),
        ),
        (evidence, try_evidence),
        (answer.signature, lambda data: try_evidence(replace(answer, signature=data).encode())),
        (answer.quote, Quote.parse),  # directly, since no changed quote gets past its signature
        (challenge, Challenge.parse),
    ]


def main() -> None:
    warnings.simplefilter("ignore")  # cryptography warns of each odd certificate
    with TemporaryDirectory() as folder:
        parts = targets(Path(folder))
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        for index, (seed, _) in enumerate(parts):
            (corpus / str(index)).write_bytes(bytes([index]) + seed)

        def try_input(data: bytes) -> None:
            if data:
                with suppress(VerificationError):
                    parts[data[0] % len(parts)][1](data[1:])

        atheris.Setup([*sys.argv, "-max_len=9000", str(corpus)], try_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
