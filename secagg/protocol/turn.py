"""What a site and the referee each have at hand while they answer one request of a round."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from secagg.errors import PeerError
from secagg.protocol.messages import Confirmation, Quorum
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.session import Session
from secagg.protocol.steps import Step
from secagg.protocol.store import Store
from secagg.protocol.wire import AnyStatement, Record, Scope, Signed

_State = TypeVar("_State", bound=Record)


class Answer(Record):
    """A stored reply, with the digest of the only request that it is given to."""

    request: bytes
    reply: bytes
    passenger: bytes = b""

    def repeat(self, request: bytes, step: Step) -> bytes:
        if request != self.request:
            raise PeerError(COORDINATOR, f"sent a second, different {step} request in one round")
        return self.reply


@dataclass
class Turn(Generic[_State]):
    """A party in a round. Changes to `state` last only once its machine stores them."""

    party: Party
    store: Store
    session: Session
    scope: Scope
    state: _State

    def change(self, **changes: Any) -> None:
        self.state = self.state.replace(**changes)
        if "setup" in changes:  # from which a site's cached terms follow
            vars(self).pop("terms", None)

    def say(self, kind: type[AnyStatement], **fields: Any) -> AnyStatement:
        return kind.said(self.scope, self.party.name, **fields)

    def verify_peer(self, kind: type[AnyStatement], signed: Signed, sender: str) -> AnyStatement:
        return self.session.verify_peer(self.party, kind, signed, sender, self.scope)

    def require_quorum(self, quorum: Quorum, voters: Collection[str], transcript: bytes) -> None:
        for site, signed in quorum.confirmations.items():
            said = self.verify_peer(Confirmation, signed, site)
            if site not in voters or said.transcript != transcript:
                raise PeerError(COORDINATOR, f"counted {site}, who did not confirm this verdict")
        given, needed = len(quorum.confirmations), self.party.plan.quorum(len(voters))
        if given < needed:
            raise PeerError(COORDINATOR, f"asked to unmask with {given} of {needed} confirmations")
