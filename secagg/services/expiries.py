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
from secagg.services.board.hosting import Hosting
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
    """Return them all, as far as this party has seen them renewed."""
    lists = Revocations(party, store)
    found = [
        Expiry("bulletin", name, lists.newest(name).expires, _renewal(name))
        for name in party.plan.organisations
    ]
    return [*found, _token(party), _certificate(folder, party)]


def own_certificate(folder: Path) -> list[Expiry]:
    """Return that of `secagg host --certificate`, if it has one.

    Ask when the service starts: it goes on showing that certificate after the file is renewed.
    """
    if not ((hosting := Hosting.find(folder)) and hosting.certificate):
        return []
    remedy = f"renew {hosting.certificate}, and restart `secagg host`"
    return [Expiry("certificate", hosting.address, _end_of(hosting.certificate), remedy)]


def _renewal(organisation: str) -> str:
    return f"{organisation} starts its service, or runs `secagg org renew` and sends the bulletin"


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
    until = _end_of(folder / (tls.CERTIFICATE if party.name == COORDINATOR else tls.PEER))
    remedy = "make the coordinator's keys in a new folder, and enrol them"
    return Expiry("certificate", COORDINATOR, until, remedy)


def _end_of(file: Path) -> int:
    try:
        certificate = x509.load_pem_x509_certificate(read_file(file))
    except ValueError:  # a site's copy is empty while the coordinator is revoked
        return 0
    return int(certificate.not_valid_after_utc.timestamp())
