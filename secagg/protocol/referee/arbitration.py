"""The referee's part in blame: it alone can check a site's claims against its sealed sketch."""

from secagg.crypto.sealing import SealingKey
from secagg.errors import PeerError, VerificationError
from secagg.protocol import claims, derivations
from secagg.protocol.messages import Arbitration, Claims
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.session import Session
from secagg.protocol.terms import Opening, Terms
from secagg.protocol.wire import Record


class Case(Record):
    opening: Opening
    transcript: bytes
    sketches: dict[str, bytes]  # of the accepted sites


def inconsistent(party: Party, session: Session, case: Case, request: Arbitration) -> list[str]:
    terms = Terms(party.plan, party.plan_digest, case.opening)
    key, found = SealingKey(session.sealing_key), []
    for site, signed in request.claims.items():
        said = session.verify_peer(party, Claims, signed, site, request.scope)
        if (
            said.transcript != case.transcript
            or site not in case.sketches.keys() & request.residuals.keys()
        ):
            raise PeerError(COORDINATOR, f"relayed claims of {site} that are not part of this case")
        try:
            plain = key.unseal(
                said.claims, derivations.referee_binding("claims", terms.context, site)
            )
        except VerificationError:
            plain = b"unreadable"
        if not claims.adds_up(
            terms, case.sketches, said, plain, request.residuals[site], case.sketches[site]
        ):
            found.append(site)
    return found
