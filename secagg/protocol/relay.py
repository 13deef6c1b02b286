"""A relay as a state machine: it adds up the hidden uploads that sites have left with it."""

from collections.abc import Callable

import numpy as np

from secagg.crypto.hashing import Bytes, sha256
from secagg.crypto.masks import WORD
from secagg.errors import PeerError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.responder import Responder
from secagg.protocol.session import Session
from secagg.protocol.steps import RELAY_STEPS, Step
from secagg.protocol.store import Store
from secagg.protocol.wire import Packet, Statement
from secagg.tensors.layout import raw

Held = Callable[[str, bytes, int], Bytes | None]  # what a site left under that digest and size


class Relay(Responder):
    """It keeps nothing of a round, and says only what the coordinator could have had directly."""

    STEPS = RELAY_STEPS

    def __init__(self, party: Party, store: Store, held: Held) -> None:
        super().__init__(party, store)
        self._held = held

    def handle(self, packet: Packet) -> Packet:
        return self._respond(packet, self._gather)

    def _end_round(self, session: Session) -> None:
        """It has no secret of a round to erase."""

    def _gather(self, step: Step, session: Session, request: Statement, digest: bytes) -> Packet:
        if not isinstance(request, say.Gather):
            raise PeerError(COORDINATOR, f"sent {step} to a relay")
        total, summed = np.zeros(0, WORD), dict[str, bytes]()
        for site, signed in request.uploads.items():
            hidden = self._held(site, signed, request.size * WORD.itemsize)
            # Or a site could have the relay named for a sum that it had spoilt itself.
            if hidden is None or derivations.bulk_digest(request.context, site, hidden) != signed:
                continue
            words = np.frombuffer(hidden, WORD)[: request.words]
            total = np.add(total, words, out=total) if summed else words.copy()
            summed[site] = signed
        said = say.Gathered.said(
            request.scope, self._party.name, request=digest, uploads=summed, sum=sha256(raw(total))
        )
        return Packet(step, request.round, said.sign(self._party.key).pack(), raw(total))
