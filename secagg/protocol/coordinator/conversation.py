"""What the coordinator asks in each step of a round, and what it requires of each reply."""

from collections.abc import Mapping, Sequence

from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.plan import REFEREE
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.steps import Step
from secagg.protocol.terms import require_fitting
from secagg.protocol.wire import Packet, Signed, Statement
from secagg.tensors import sketch

_BOUND_TO_THE_TERMS = (say.Upload, say.SketchReport, say.Verdict)


class Conversation:
    """Writes the requests and checks the replies of the common steps, and hands on the rest."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._scheme = SCHEMES[ledger.party.plan.scheme].coordinator(ledger)
        self._judge = JUDGES[ledger.party.plan.judge]

    def requests(self, step: Step, parties: Sequence[str]) -> dict[str, Packet]:
        ledger, said = self._ledger, self._statements(step, parties)
        packets: dict[int, Packet] = {}
        for each in said.values():
            if id(each) not in packets:  # one that goes to many is signed once
                signed = each if isinstance(each, Signed) else each.sign(ledger.party.key)
                bulk = self._scheme.bulk(step)
                packets[id(each)] = Packet(step, ledger.scope.round, signed.pack(), bulk)
        return {party: packets[id(each)] for party, each in said.items()}

    def check_reply(self, reply: Statement, packet: Packet) -> None:
        """Raise for a bad reply. Others would refuse any request that enclosed it."""
        ledger = self._ledger
        if isinstance(reply, _BOUND_TO_THE_TERMS) and reply.context != ledger.terms.context:
            raise VerificationError("it was made for another model or other scales")
        self._scheme.check_reply(reply, packet)
        match reply:
            case say.Announcement():
                require_fitting(ledger.party.plan, ledger.state.setup, reply)
            case say.Upload():
                if (
                    derivations.bulk_digest(reply.context, reply.sender, packet.bulk)
                    != reply.hidden
                ):
                    raise VerificationError("its hidden update is not the one that it signed")
            case say.SketchReport():
                if reply.draw != self._draw().digest:
                    raise VerificationError("it answers another draw")
                if len(reply.sketch) != sketch.BYTES + self._judge.overhead:
                    raise VerificationError("its sketch has the wrong size")
            case say.Verdict():
                judged = sorted([*reply.accepted, *reply.rejected])
                if reply.uploads != ledger.state.uploads or judged != sorted(ledger.present()):
                    raise VerificationError("it is not a verdict on the sites that it was given")

    def _statements(self, step: Step, parties: Sequence[str]) -> Mapping[str, Statement | Signed]:
        ledger = self._ledger
        match step:
            case Step.TRAIN:
                return dict.fromkeys(parties, ledger.state.train)
            case Step.UPLOAD:
                announcements = ledger.all_signed(Step.TRAIN, ledger.terms.cohort)
                key = ledger.signed(Step.KEY, REFEREE) if ledger.state.setup.key else None
                request = ledger.say(say.Announcements, announcements=announcements, key=key)
                return dict.fromkeys(parties, request)
            case Step.SKETCH:
                return dict.fromkeys(parties, self._draw())
            case Step.JUDGE:
                return self._judge.requests(ledger, self._scheme.uploads_for_the_judge())
            case Step.CLOSE:
                return dict.fromkeys(parties, ledger.say(say.Close, notices=ledger.notices()))
        return self._scheme.requests(step, parties)

    def _draw(self) -> say.Draw:
        state = self._ledger.state
        return self._ledger.say(say.Draw, nonce=state.nonce, uploads=state.uploads)
