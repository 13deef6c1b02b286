"""Evidence that is only the holder's word for its code. It shows drift, and not honesty."""

from collections.abc import Collection
from dataclasses import dataclass

from secagg.errors import VerificationError, printable
from secagg.identity.evidence import Appraiser, Attester, Evidence, software_evidence


class SoftwareAttester(Attester):
    """Reports the hash of the installed library."""

    def attest(self, binding: bytes, challenge: bytes) -> bytes:
        return binding + software_evidence().measurement.encode()


@dataclass(frozen=True)
class SoftwareAppraiser(Appraiser):
    """Accepts a reported hash if it is one of the reference values."""

    measurements: Collection[str]

    def appraise(
        self, offer: bytes, evidence: bytes, binding: bytes, secret: bytes, now: float
    ) -> Evidence:
        if not evidence.startswith(binding):
            raise VerificationError("its evidence is for another nonce or key")
        measurement = evidence.removeprefix(binding).decode(errors="replace")
        if measurement not in self.measurements:
            raise VerificationError(
                f"its code has the hash {printable(measurement)}, which is not a reference value"
            )
        return Evidence("software", measurement)
