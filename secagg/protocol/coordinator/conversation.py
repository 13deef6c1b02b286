"""What the coordinator asks in each step of a round, and what it requires of the replies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from secagg.crypto.masks import WORD
from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.trend import scaled_trends
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.plan import REFEREE
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.steps import Step
from secagg.protocol.terms import require_fitting
from secagg.protocol.wire import Packet, Signed, Statement, sign_both


class Conversation:
    """Writes the requests and checks the replies of the common steps, and hands on the rest."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._scheme = SCHEMES[ledger.party.plan.scheme].coordinator(ledger)
        self._judge = JUDGES[ledger.party.plan.judge]

    def requests(self, step: Step, parties: Sequence[str]) -> dict[str, Packet]:
        ledger, said = self._ledger, self._statements(step, parties)
        packets: dict[int, Packet] = {}
        first = Step.SKETCH if ledger.party.plan.filtered else Step.CONFIRM
        rider = self._announcements() if step is first and ledger.state.setup.early else None
        for each in said.values():
            if id(each) not in packets:  # one that goes to many is signed once
                message, passenger = sign_both(each, rider, ledger.party.key)
                bulk = self._scheme.bulk(step)
                packet = Packet(step, ledger.scope.round, message.pack(), bulk, passenger)
                packets[id(each)] = self._with_room(packet)
        requests = {party: packets[id(each)] for party, each in said.items()}
        for party, bulk in self._judge.bulks(ledger, step).items():
            if party in requests:
                requests[party] = replace(requests[party], bulk=bulk)
        return requests

    def work_ahead(self, step: Step) -> None:
        """Begin what the end of a step needs, and its replies cannot change."""
        if step is Step.SKETCH:
            scaled_trends(self._ledger).begin(self._ledger.terms.size)
        self._scheme.work_ahead(step)

    def _with_room(self, packet: Packet) -> Packet:
        """Say how much may travel beside the reply, so that no more is ever stored."""
        ledger, step = self._ledger, packet.step
        if step is Step.SKETCH:
            return replace(packet, room=self._judge.report_bytes(ledger))
        if step is Step.TRAIN:
            packet = replace(packet, relays=ledger.state.relays)
            if not ledger.state.setup.train.invites:
                return packet
            ledger = ledger.if_early()
        elif step is not Step.UPLOAD:
            return packet
        room = SCHEMES[ledger.party.plan.scheme].upload_bytes(ledger.terms)
        relayed = ledger.terms.relayed_words * WORD.itemsize
        return replace(packet, room=room, relays=ledger.state.relays, relayed=relayed)

    def check_reply(self, reply: Statement, packet: Packet) -> None:
        """Raise for a bad reply. Others would refuse any request that enclosed it."""
        ledger = self._ledger
        if isinstance(reply, say.Upload | say.SketchReport | say.Verdict):
            terms = ledger.terms
            expected = terms.upload_context if isinstance(reply, say.Upload) else terms.context
            if reply.context != expected:
                raise VerificationError("it was made for another model or other scales")
        self._scheme.check_reply(reply, packet)
        match reply:
            case say.Announcement():
                require_fitting(ledger.party.plan, ledger.state.setup, reply)
            case say.Upload() if reply.rest and not ledger.terms.relayed_words:
                raise VerificationError("it is made for a relay, and this round uses none")
            case say.Upload() if packet.via:
                if packet.via not in ledger.state.relays or not ledger.terms.relayed_words:
                    raise VerificationError("it went to a relay that this round does not use")
                if derivations.rest_digest(reply.context, reply.sender, packet.bulk) != reply.rest:
                    raise VerificationError("the rest of its upload is not the one that it signed")
            case say.Upload():
                if (
                    derivations.bulk_digest(reply.context, reply.sender, packet.bulk)
                    != reply.hidden
                ):
                    raise VerificationError("its hidden update is not the one that it signed")
            case say.SketchReport():
                if reply.draw != ledger.draw.digest:
                    raise VerificationError("it answers another draw")
            case say.Verdict():
                judged = sorted([*reply.accepted, *reply.rejected])
                if reply.uploads != ledger.state.uploads or judged != sorted(ledger.present()):
                    raise VerificationError("it is not a verdict on the sites that it was given")
        self._judge.check_reply(ledger, reply, packet)

    def _statements(self, step: Step, parties: Sequence[str]) -> Mapping[str, Statement | Signed]:
        ledger = self._ledger
        match step:
            case Step.TRAIN:
                return dict.fromkeys(parties, ledger.state.train)
            case Step.UPLOAD:
                return dict.fromkeys(parties, self._announcements())
            case Step.SKETCH:
                return dict.fromkeys(parties, ledger.draw)
            case Step.JURY | Step.JUDGE | Step.REVEAL:
                return self._judge.requests(ledger, self._scheme.uploads_for_the_judge())
            case Step.CLOSE:
                return dict.fromkeys(parties, ledger.say(say.Close, notices=ledger.notices()))
        return self._scheme.requests(step, parties)

    def unlocked(self) -> Mapping[str, Packet]:
        return self._scheme.unlocked()

    def _announcements(self) -> say.Announcements:
        ledger, setup = self._ledger, self._ledger.state.setup
        return ledger.say(
            say.Announcements,
            announcements=ledger.all_signed(Step.TRAIN, ledger.terms.cohort),
            key=ledger.signed(Step.KEY, REFEREE) if setup.key else None,
            early=setup.early or None,
            tag_seed=ledger.tag_seed if ledger.party.plan.tagged else None,
        )
