"""The checks on an audit log, one record at a time, in memory that does not grow with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError

from secagg.audit import records
from secagg.audit.records import Line
from secagg.crypto.hashing import DIGEST_BYTES
from secagg.crypto.signing import VerifyingKey, fingerprint
from secagg.errors import VerificationError, describe
from secagg.identity.revocation import RevocationList
from secagg.identity.tokens import Identity
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.admission import objection
from secagg.protocol.distance import is_within
from secagg.protocol.early import obstacle
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.party import Gatekeeper
from secagg.protocol.plan import COORDINATOR, PLAN_LABEL, REFEREE, Plan, plan_digest
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.terms import (
    Announced,
    RoundSetup,
    Terms,
    require_fair_reasons,
    require_fitting,
)
from secagg.protocol.wire import AnyStatement, Scope, Signed, Statement


@dataclass(frozen=True)
class VerifiedRound:
    """What the log proves of one round."""

    record: records.RoundRecord
    weights: Mapping[str, float]  # of those whose sum was allowed to be opened
    rejected: Mapping[str, str]  # the judge's reasons
    asked: Sequence[str]
    allowed: Sequence[str] = ()  # in a void round, those whose sum a verdict allowed to be opened


class Verifier:
    """Follows an audit log, and raises a VerificationError at the first record that is false."""

    def __init__(self, first: Line, trusted: Collection[str] | None) -> None:
        """`trusted` holds the fingerprints of the only roots to rely on, if any are pinned."""
        opening = first.parse()  # it carries the token that verifies it
        if not isinstance(opening, records.OpeningRecord):
            raise VerificationError("the log does not begin with its opening")
        self.gate = _gatekeeper(opening, trusted)
        self.plan, self.run = self.gate.plan, bytes.fromhex(opening.run)
        self.judge = JUDGES[self.plan.judge].signer
        coordinator = self._coordinator_of(opening)
        self.members: dict[str, Identity] = {}
        self.round_trips: Mapping[str, int] = {}  # in microseconds, as the coordinator says
        self.closing: records.ClosingRecord | None = None
        self.rounds = 0
        self._coordinator = coordinator.key
        self._head = self._roster = bytes(DIGEST_BYTES)
        self._roster_version = 0
        self._revocations: dict[str, RevocationList] = {}
        self._model: str | None = None
        self._model_may_change = True
        self._trained = False
        self._follow(first)

    def take(self, line: Line) -> VerifiedRound | None:
        before = self._head
        record = self._follow(line)
        if self.closing:
            raise VerificationError("it comes after the closing record")
        match record:
            case records.RosterRecord():
                self._take_roster(record)
            case records.ModelRecord():
                if not self._model_may_change:
                    raise VerificationError("the model changes, though no sum was opened")
                self._model, self._model_may_change = record.model, False
            case records.DistancesRecord():
                self.round_trips = record.microseconds
            case records.RoundRecord():
                return self._take_round(record, before)
            case records.ClosingRecord():
                self._take_closing(record, before)
            case _:
                raise VerificationError("it opens the log a second time")
        return None

    def statement(
        self, kind: type[AnyStatement], packed: bytes, sender: str, round_: int
    ) -> tuple[AnyStatement, bytes]:
        """A verified statement, and its digest."""
        if (key := self.key_of(sender)) is None:
            raise VerificationError(f"it quotes {sender}, who is not on the roster")
        try:
            signed, most = Signed.unpack(packed), len(self.plan.sites) + len(self.plan.relays)
            said = kind.verify(signed, key, sender, Scope(self.run, round_), most)
        except VerificationError as error:
            raise VerificationError(f"the {kind.label()} of {sender} is bad: {error}") from None
        return said, signed.digest

    def key_of(self, name: str) -> VerifyingKey | None:
        if name == COORDINATOR:
            return self._coordinator
        return self.members[name].key if name in self.members else None

    def _coordinator_of(self, opening: records.OpeningRecord) -> Identity:
        try:
            return self.gate.verify_token(opening.token, COORDINATOR, opening.time)
        except VerificationError as error:
            raise VerificationError(f"it is in the coordinator's name, but {error}") from None

    def _follow(self, line: Line) -> records.AnyRecord:
        line.verify(self._coordinator)
        record = line.parse()
        if record.previous != self._head.hex():
            raise VerificationError(
                "it does not follow the one before: a record was dropped, repeated or moved"
            )
        self._head = line.digest
        return record

    def _take_roster(self, record: records.RosterRecord) -> None:
        roster, digest = self.statement(say.Roster, record.roster, COORDINATOR, 0)
        if roster.version <= self._roster_version:
            raise VerificationError("its roster is no newer than the one before")
        for name, root in self.gate.roots.items():
            offered = RevocationList.verify(roster.revocations.get(name, b""), root, name)
            known = self._revocations.get(name, offered)
            self._revocations[name] = max(known, offered, key=lambda each: each.version)
        self._revocations[self.plan.coordinator].require_not_revoked(self._coordinator.raw)
        self.members = {name: self._member(name, roster) for name in roster.joins}
        self._roster, self._roster_version = digest, roster.version

    def _member(self, name: str, roster: say.Roster) -> Identity:
        if name not in self.plan.members:
            raise VerificationError(f"it lists {name}, who is not in the plan")
        try:
            # The log's times are the coordinator's word. Peers checked expiry by their own clocks.
            _, identity = self.gate.identify(say.Join, roster.joins[name], name, roster.scope, 0)
            self._revocations[self.plan.subject(name).organisation].require_not_revoked(
                identity.key.raw
            )
        except VerificationError as error:
            raise VerificationError(f"it lists {name}, but {error}") from None
        return identity

    def _take_round(self, record: records.RoundRecord, before: bytes) -> VerifiedRound:
        if record.round != self.rounds + 1:
            raise VerificationError(f"it is round {record.round}, after round {self.rounds}")
        train, digest = self.statement(say.Train, record.train, COORDINATOR, record.round)
        if (train.log, train.roster) != (before, self._roster):
            raise VerificationError("the sites were shown another log or roster before this round")
        given = derivations.instructions(
            bytes.fromhex(record.model), bytes.fromhex(record.settings)
        )
        if record.model != self._model or train.model != given:
            raise VerificationError("the sites were given another model than the log's")
        for site in train.cohort:
            if not is_within(self.plan.max_km, self.round_trips.get(site)):
                raise VerificationError(f"it asks {site}, who is not shown to be within max_km")
        if bool(record.accepted) == bool(record.failure):
            raise VerificationError("it is neither void nor completed")
        setup = self._setup(record, RoundSetup(train=train, train_digest=digest, announced={}))
        verified = VerifiedRound(record, {}, {}, train.cohort)
        if record.accepted:
            verified = self._completed(record, setup)
            self._model_may_change |= not train.tally
            self._trained |= not train.tally
        elif record.verdict is not None:
            verdict, _ = self.statement(say.Verdict, record.verdict, self.judge, record.round)
            verified = VerifiedRound(record, {}, {}, train.cohort, verdict.accepted)
        self.rounds = record.round
        return verified

    def _setup(self, record: records.RoundRecord, setup: RoundSetup) -> RoundSetup:
        announced, key = {}, b""
        for site, packed in record.announcements.items():
            said, digest = self.statement(say.Announcement, packed, site, record.round)
            require_fitting(self.plan, setup, said)
            announced[site] = Announced(announcement=said, digest=digest)
        if record.key is not None:
            key = self.statement(say.RoundKey, record.key, REFEREE, record.round)[1]
        return setup.replace(announced=announced, key=key)

    def _completed(self, record: records.RoundRecord, setup: RoundSetup) -> VerifiedRound:
        verdict, digest = self.statement(
            say.Verdict, record.verdict or b"", self.judge, record.round
        )
        terms = Terms(self.plan, self.gate.plan_digest, setup)
        if verdict.context == derivations.settled_context(terms.context):
            if why := obstacle(terms):
                raise VerificationError(f"it let the early uploads stand, but {why}")
            terms = Terms(self.plan, self.gate.plan_digest, setup.replace(early=True))
        if verdict.context != terms.context or verdict.accepted != record.accepted:
            raise VerificationError("its verdict is on another round, or accepts other sites")
        accepted = set(record.accepted)
        if not accepted <= set(terms.cohort) or len(accepted) < self.plan.min_sites:
            raise VerificationError("its sum is not of enough of the sites that took part")
        require_fair_reasons(terms, verdict)
        if found := objection(terms, accepted):
            raise VerificationError(f"it accepts {found[0]}, but {found[1]}")
        transcript = derivations.transcript(terms.context, digest)
        SCHEMES[self.plan.scheme].require_proof(terms, transcript, partial(self._logged, record))
        weights = {site: terms.weights[site] for site in self.plan.ordered(accepted)}
        return VerifiedRound(record, weights, verdict.rejected, setup.train.cohort)

    def _logged(self, record: records.RoundRecord, kind: type[Statement]) -> dict[str, Statement]:
        packed = {
            say.Confirmation: record.confirmations,
            say.Opened: {REFEREE: record.opened or b""},
        }
        return {
            sender: self.statement(kind, each, sender, record.round)[0]
            for sender, each in packed[kind].items()
        }

    def _take_closing(self, record: records.ClosingRecord, before: bytes) -> None:
        leave, digest = self.statement(say.Leave, record.leave, COORDINATOR, 0)
        if (leave.log, leave.model.hex(), record.model) != (before, self._model, self._model):
            raise VerificationError("it closes another log, or with another model")
        if (leave.rounds, leave.file.hex()) != (self.rounds, record.sha256):
            raise VerificationError("the sites were told of other rounds, or of another file")
        if not self._trained:
            raise VerificationError("no round of training was completed, so no site made its model")
        for name, packed in record.acknowledgements.items():
            if self.statement(say.Acknowledgement, packed, name, 0)[0].request != digest:
                raise VerificationError(f"{name} acknowledged another ending")
        self.closing = record


def _gatekeeper(opening: records.OpeningRecord, trusted: Collection[str] | None) -> Gatekeeper:
    text = opening.plan.encode()
    try:
        plan = Plan.model_validate_json(text)
    except ValidationError as error:
        raise VerificationError(f"its plan is malformed ({describe(error)})") from None
    roots = {}
    for name in plan.organisations:
        root = roots[name] = VerifyingKey(opening.roots.get(name, b""))
        if fingerprint(root.raw) != plan.roots.get(name):
            raise VerificationError(f"its root for {name} is not the one that the plan names")
        if trusted is not None and fingerprint(root.raw) not in trusted:
            raise VerificationError(f"its root for {name} is not among those given with --trust")
        try:
            root.verify(opening.signatures.get(name, b""), PLAN_LABEL, text)
        except VerificationError:
            raise VerificationError(f"its plan is not signed by {name}") from None
    return Gatekeeper(plan, plan_digest(text), roots)
