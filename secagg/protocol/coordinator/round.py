"""The coordinator as a state machine for one round: it asks, verifies and moves on."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from secagg.crypto.hashing import DIGEST_BYTES, SEED_BYTES
from secagg.crypto.masks import WORD
from secagg.crypto.signing import VerifyingKey
from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.average import Average, average
from secagg.protocol.coordinator.cohort import kept_out
from secagg.protocol.coordinator.conversation import Conversation
from secagg.protocol.coordinator.decisions import Decisions
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.exchange import NO_ANSWER, Failure, Reply, bad_reply
from secagg.protocol.coordinator.forecast import carried_over
from secagg.protocol.coordinator.ledger import Ledger, Reputation, RoundState
from secagg.protocol.coordinator.relaying import ErrandsDue, Relaying
from secagg.protocol.judges.verdict import Scores
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.store import Store
from secagg.protocol.terms import RoundSetup
from secagg.protocol.wire import Packet, Scope, Signed, Statement, require_size
from secagg.tensors.layout import Tensors

ATTEMPTS = 3  # at a round that stalls; each may cost the sites a round of their budgets


@dataclass(frozen=True)
class Outcome:
    """How a round ended: the mean or the failure, who was in the sum, and why others were not."""

    round: int
    average: Average | None  # None if the round is void
    failure: str | None
    weights: Mapping[str, float]  # of the accepted sites
    excluded: Mapping[str, Reason]
    flagged: Mapping[str, str]  # by a rule that the plan does not enforce
    warnings: tuple[str, ...]
    repeat_with: tuple[str, ...] = ()  # a cohort with which a new round would succeed
    scores: Scores = field(default_factory=dict)  # unless a referee judged
    uploads: int = 0  # the most that a site can have made in this run
    remedy: str | None = None  # if it is void because it stalled: what would let the next finish
    short_handed: bool = False  # if it is void because sites were absent

    @property
    def excluded_texts(self) -> dict[str, str]:
        """The reasons as plain text, for files and for callers."""
        return {site: str(reason) for site, reason in self.excluded.items()}

    @property
    def why(self) -> str:
        """Why the round failed, with each reason for leaving sites out."""
        sites = defaultdict(list)
        for site, reason in self.excluded_texts.items():
            sites[reason].append(site)
        reasons = "".join(f"; {', '.join(names)}: {reason}" for reason, names in sites.items())
        return f"{self.failure}{reasons}"


class Round:
    """The coordinator in one round. All that it knows is in the store, so it can stop anywhere.

    An engine sends `requests`, hands each reply to `receive`, and calls `advance`, until `step`
    is None. Then `outcome` has the result.
    """

    def __init__(self, party: Party, store: Store, state: RoundState | None = None) -> None:
        self._plan = party.plan
        self.ledger = Ledger(party, store, state)
        directory = Directory.read(store)
        # A round rests on its roster. If that changed while the run was down, nobody is asked.
        same = directory.roster == self.ledger.state.setup.train.roster
        self._members = directory.sites if same else {}
        self._sites = {entry.address: site for site, entry in self._members.items()}

    @classmethod
    def begin(
        cls,
        party: Party,
        store: Store,
        cohort: Collection[str],
        tensors: say.TensorSpecs,
        model: bytes,
        repeats: Outcome | None = None,
        log: bytes = bytes(DIGEST_BYTES),
        tally: bool = False,
        absent: Mapping[str, Reason] | None = None,
    ) -> Self:
        directory, last = Directory.read(store), Ledger.last_state(store)
        scope = Scope(directory.run, last.setup.train.round + 1 if last else 1)
        reputation = last.reputation if last else Reputation()
        reputation = reputation.replace(rounds=reputation.rounds + (not tally))
        excluded = kept_out(party, directory, reputation, reputation.rounds, cohort)
        # One that is here, and that the engine has left out, must not be called to the jury.
        excluded |= {s: why for s, why in (absent or {}).items() if s in directory.ready.values()}
        nonce = secrets.token_bytes(SEED_BYTES)
        train = say.Train.said(
            scope,
            COORDINATOR,
            roster=directory.roster,
            cohort=party.plan.ordered(set(cohort) - excluded.keys()),
            model=model,
            tensors=tensors,
            commitment=derivations.nonce_commitment(scope, nonce),
            log=log,
            tally=tally,
        )
        if party.plan.tagged:
            train = train.replace(tag=derivations.tag_commitment(derivations.tag_seed(nonce)))
        all_current = not directory.outdated({*party.plan.sites, REFEREE})
        if all_current:
            proposal = reputation.forecast(tally).proposal(party, train)
            if repeats and last:
                proposal = carried_over(last.setup.train.proposal)
            train = train.replace(proposal=proposal)
        state = RoundState(
            all_current=all_current,
            nonce=nonce,
            setup=RoundSetup(train=train, train_digest=train.digest, announced={}),
            reputation=reputation,
            train=train.sign(party.key),
            step=None,
            asked=(),
            excluded=excluded,
            relays=directory.serving(filter(reputation.may_serve, party.plan.relays)),
        )
        if repeats:
            warning = f"the round was repeated, because {repeats.failure}"
            state = state.replace(excluded={**repeats.excluded, **excluded}, warnings=(warning,))
        lost = {}
        if party.plan.referee and REFEREE not in directory.ready:
            away = Reason("it is not connected", Cause.ABSENT)
            lost[REFEREE] = directory.refused.get(REFEREE, away)
        Decisions(ledger := Ledger.new_round(party, store, state)).after(None, lost)
        return cls(party, store, ledger.state)

    @property
    def step(self) -> Step | None:
        return Step(self.ledger.state.step) if self.ledger.state.step else None

    def requests(self) -> dict[str, Packet]:
        if self._errands:
            asked = (party for party in self._errands if party in self._members)
            return {self._members[party].address: self._errand(party) for party in asked}
        asked = (site for site in self.ledger.state.asked if site in self._members)
        waiting = [site for site in asked if self._awaits(site)]
        if self.step is None or not waiting:
            return {}
        conversation = Conversation(self.ledger)
        packets = conversation.requests(self.step, waiting)
        conversation.work_ahead(self.step)
        return {self._members[site].address: packet for site, packet in packets.items()}

    def receive(self, address: str, reply: Reply) -> None:
        ledger, step, site = self.ledger, self.step, self._sites.get(address, "")
        on_errand = site in self._errands
        if step is None or not (on_errand or self._awaits(site)):
            return
        if isinstance(reply, Failure) and reply.cause is Cause.REFUSED:
            Directory.read(ledger.store).to_greet_again(address).write(ledger.store)
        if on_errand:
            self._end_errand(site, reply)
            return
        if isinstance(reply, Failure):
            self._lose(site, reply.at(step))
            return
        if reply.protocol != self._members[site].protocol:
            Directory.read(ledger.store).speaking(address, reply.protocol).write(ledger.store)
        try:
            signed = self._verified(MOVES[step].reply, site, reply, ledger)
            if reply.passenger:
                self._keep_passenger(step, site, reply)
        except VerificationError as error:
            self._lose(site, bad_reply(step, error))
        else:
            self._keep(step, site, signed, reply)

    def advance(self) -> None:
        for party in self._errands:
            self._end_errand(party, NO_ANSWER)
        if step := self.step:
            late = [site for site in self.ledger.state.asked if self._awaits(site)]
            lost = dict.fromkeys(late, NO_ANSWER.at(step)) | self.ledger.state.lost
            if step is Step.CONFIRM:
                self._keep_unlocked()
            before = self.ledger.state
            try:
                Decisions(self.ledger).after(step, lost)
            except ErrandsDue:
                self.ledger.state = before

    def outcome(self, model: Tensors | None = None) -> Outcome:
        """Return how the round ended. `model` is the one that the sites measured changes by."""
        ledger, state = self.ledger, self.ledger.state
        excluded = {site: state.excluded[site] for site in self._plan.ordered(state.excluded)}
        flagged = {site: why for site, why in state.flagged.items() if site not in excluded}
        mean = (
            None
            if state.failure
            else average(ledger.terms, state.accepted, ledger.opened_sum(), model)
        )
        return Outcome(
            round=ledger.scope.round,
            average=mean,
            failure=state.failure,
            weights={site: ledger.terms.weights[site] for site in state.accepted if mean},
            excluded=excluded,
            flagged=flagged,
            warnings=state.warnings + (mean.warnings if mean else ()),
            repeat_with=state.repeat_with,
            scores=state.scores,
            uploads=state.reputation.uploads,
            remedy=state.remedy,
            short_handed=state.short_handed,
        )

    def _verified(self, kind: type[Statement], site: str, reply: Packet, ledger: Ledger) -> Signed:
        sites, key = len(self._plan.sites), VerifyingKey(self._members[site].member.key)
        signed = reply.signed(kind, sites)
        if ledger.state.setup.train.proposal is None:  # a member may be of the first release
            signed.require_only(joint=False, macs=False)
        Conversation(ledger).check_reply(kind.verify(signed, key, site, ledger.scope, sites), reply)
        return signed

    def _keep(self, step: Step, site: str, signed: Signed, reply: Packet) -> None:
        at_relay = step is Step.UPLOAD and reply.via
        if at_relay:
            Relaying(self.ledger).keep_rest(site, reply.via, reply.bulk)
        self.ledger.keep(step, site, signed, b"" if at_relay else reply.bulk)

    @property
    def _errands(self) -> Collection[str]:
        return Relaying(self.ledger).errands if self._plan.relays else ()

    def _errand(self, party: str) -> Packet:
        ledger = self.ledger
        if party in self._plan.sites:  # it repeats its answer, and this time goes direct
            request = Conversation(ledger).requests(Step.UPLOAD, [party])[party]
            return replace(request, relays=(), relayed=0)
        asked = Relaying(ledger).request(party)
        signed = asked.sign(ledger.party.key).pack()
        return Packet(Step.GATHER, asked.round, signed, room=asked.words * WORD.itemsize)

    def _end_errand(self, party: str, reply: Reply) -> None:
        relaying, failure = Relaying(self.ledger), None
        step = Step.UPLOAD if party in self._plan.sites else Step.GATHER
        try:
            if isinstance(reply, Failure):
                failure = reply.at(step)
            elif step is Step.UPLOAD:
                relaying.keep_upload(party, reply.bulk)
            else:
                signed = self._verified(say.Gathered, party, reply, self.ledger)
                relaying.keep_gathered(say.Gathered.unpack(signed.body), reply.bulk)
        except VerificationError as error:
            failure = bad_reply(step, error)
        relaying.end_errand(party, failure and str(failure))

    def _keep_passenger(self, step: Step, site: str, reply: Packet) -> None:
        ledger = self.ledger
        if step is Step.CONFIRM:
            require_size(reply.passenger, say.Dealing.max_bytes(len(self._plan.sites)))
            ledger.keep_locked(site, say.Locked.unpack(reply.passenger))
        elif step is Step.TRAIN and ledger.state.setup.train.invites:
            upload = self._verified(say.Upload, site, reply.riding(Step.UPLOAD), ledger.if_early())
            self._keep(Step.UPLOAD, site, upload, reply)
        else:
            raise VerificationError("it carries a statement that nobody asked for")

    def _keep_unlocked(self) -> None:
        ledger = self.ledger
        for site, reply in Conversation(ledger).unlocked().items() if self._members else ():
            with suppress(VerificationError):  # it is asked again, and then judged
                ledger.keep(Step.UNMASK, site, self._verified(say.Seeds, site, reply, ledger), b"")

    def _awaits(self, site: str) -> bool:
        state, step = self.ledger.state, self.step
        if step is None or site not in state.asked or site in state.lost:
            return False
        return not self.ledger.has_answered(step, site)

    def _lose(self, site: str, reason: Reason) -> None:
        self.ledger.change(lost={**self.ledger.state.lost, site: reason})
        self.ledger.save()
