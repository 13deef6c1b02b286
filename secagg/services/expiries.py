"""What a party depends on that runs out, when it does, and how it is renewed."""

from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from secagg.enrolment import tls
from secagg.enrolment.planning import DAY
from secagg.errors import VerificationError
from secagg.identity.tokens import Claims
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.revocations import Revocations
from secagg.protocol.store import Store
from secagg.storage.party_folder import read_file

_NOTICE = 7 * DAY


@dataclass(frozen=True)
class Expiry:
    kind: str
    holder: str
    at: int
    remedy: str
    notice: float = _NOTICE  # for how long before that a person should be warned

    @property
    def warn_at(self) -> float:
        return self.at - self.notice


def expiries(folder: Path, party: Party, store: Store) -> list[Expiry]:
    """Return them with the soonest first, as far as this party has seen them renewed."""
    lists = Revocations(party, store)
    found = [
        Expiry("bulletin", name, lists.newest(name).expires, _renewal(name))
        for name in party.plan.organisations
    ]
    found += [_token(party), _certificate(folder, party)]
    return sorted(found, key=lambda each: each.at)


def _renewal(organisation: str) -> str:
    return f"{organisation} runs `secagg org renew`, and its parties accept the new bulletin"


def _token(party: Party) -> Expiry:
    remedy = _renewal(party.plan.subject(party.name).organisation)
    if party.policy.attestation:
        remedy = "`secagg token renew` says why its issuer gives no new one"
    try:
        claims = Claims.peek(party.token)
    except VerificationError:  # it has none yet, or a damaged one
        return Expiry("token", party.name, 0, remedy)
    # An issuer's tokens are renewed halfway through a short life, which is no cause for alarm.
    return Expiry(
        "token", party.name, claims.exp, remedy, min(_NOTICE, (claims.exp - claims.iat) / 3)
    )


def _certificate(folder: Path, party: Party) -> Expiry:
    file = tls.CERTIFICATE if party.name == COORDINATOR else tls.PEER
    try:
        until = x509.load_pem_x509_certificate(read_file(folder / file)).not_valid_after_utc
    except ValueError:  # the coordinator was revoked
        return Expiry("certificate", COORDINATOR, 0, "accept the latest bulletins")
    return Expiry(
        "certificate",
        COORDINATOR,
        int(until.timestamp()),
        "make the coordinator's keys in a new folder, and enrol them",
    )
