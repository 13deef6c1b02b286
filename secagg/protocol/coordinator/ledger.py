"""What the coordinator has stored of the current round: its state, and each verified reply."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
from pydantic import Field

from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import WORD, Words
from secagg.errors import RoundAborted, SecAggError
from secagg.protocol import derivations
from secagg.protocol.coordinator.bisection import Bisection
from secagg.protocol.coordinator.directory import RUN
from secagg.protocol.coordinator.forecast import Forecast
from secagg.protocol.coordinator.penalties import Penalties
from secagg.protocol.messages import Case, Draw, Locked
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.store import Store
from secagg.protocol.terms import RoundSetup, Terms
from secagg.protocol.wire import MAX_MEMORY, AnyStatement, Record, Signed, stored
from secagg.tensors.layout import raw
from secagg.tensors.parallel import Ahead

_STATE = f"{RUN}/state"
_ROUND = f"{RUN}/round"
RELAYED = f"{_ROUND}/relayed"
TREND = f"{RUN}/trend"
OF_A_ROUND = (_STATE, _ROUND, TREND)
_STEP_OF = {move.reply: step for step, move in MOVES.items()}
_Result = TypeVar("_Result")


class Reputation(Record):
    """What each round hands to the next: the filter's memory, the trend and the penalties."""

    memory: dict[str, float] = {}  # the filter's, unless a referee keeps it
    penalties: dict[str, Penalties] = Field({}, alias="standings")
    relays: dict[str, Penalties] = {}  # apart, since the sites' are told and counted
    search: Bisection = Bisection()
    trend: str = ""  # the key under which it is stored
    rounds: int = 0  # of training: quarantine is counted in these, and not in tallies
    uploads: int = 0  # the rounds in which any site was asked for one
    training: Forecast = Forecast()
    tallies: Forecast = Forecast()

    def may_serve(self, relay: str) -> bool:
        return not self.relays.get(relay, Penalties()).is_out(self.rounds)

    def forecast(self, tally: bool) -> Forecast:
        return self.tallies if tally else self.training

    def after_sum(self, setup: RoundSetup) -> "Reputation":
        """Only a sum that opened counts, so that a round that is tried again has the same terms."""
        forecast = self.forecast(setup.train.tally).after(setup)
        return self.replace(**{"tallies" if setup.train.tally else "training": forecast})


class JuryState(Record):
    """What the coordinator keeps between the steps of a round that a jury judges."""

    reserves: tuple[str, ...] = ()  # the sites with no upload that the draw names
    case: Case | None = None  # which follows from the draw, and is kept since every check needs it
    trends: tuple[tuple[bytes, float], ...] = ()  # as `scaled_trends` gives them
    request: bytes = b""  # the digest of the latest one to the jurors
    unheard: dict[str, Reason] = {}  # the jurors with no good reply to `jury`
    panel: tuple[str, ...] = ()  # those whose answers agreed
    is_sure: bool = True  # whether they were so many that no liar can have skewed the verdict
    squares: tuple[str, ...] = ()  # what the accepted sketches' products add up to, in each group
    coordinate: int | None = None  # at which the check of the sum failed


class RoundState(Record):
    """Where a round stands at the coordinator, and all that it has decided so far."""

    max_items: ClassVar[int] = MAX_MEMORY
    latest_format: ClassVar[int] = 2  # in format 1 a reason is its text alone

    nonce: bytes
    setup: RoundSetup = Field(alias="opening")
    reputation: Reputation
    train: Signed
    step: str | None
    asked: tuple[str, ...]
    lost: dict[str, Reason] = {}  # those asked in this step whose reply was missing or bad
    excluded: dict[str, Reason] = {}
    uploads: dict[str, bytes] = {}
    benched: tuple[str, ...] = ()  # drawn once the uploads are in
    verdict: Signed | None = None
    accepted: tuple[str, ...] = ()
    flagged: dict[str, str] = {}
    scores: dict[str, dict[str, float]] = {}
    liars: dict[str, str] = {}
    failure: str | None = None
    remedy: str | None = None  # if the failure is a stall
    short_handed: bool = False  # if it came of sites that were absent
    repeat_with: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    jury: JuryState = JuryState()
    all_current: bool = False  # whether every member speaks this version of the protocol
    relays: tuple[str, ...] = ()  # those that the sites may use


class Ledger:
    """The coordinator's store, seen as one round: its state, the verified replies and the uploads.

    Only replies that have passed every check are kept, so whatever is read here can be trusted.
    """

    def __init__(self, party: Party, store: Store, state: RoundState | None = None) -> None:
        self.store = store
        self.state = state or RoundState.load(store, _STATE)
        self.party = party.in_round(self.state.setup.train)
        self.scope = self.state.setup.train.scope
        self._ahead: dict[Hashable, Ahead[Any]] = {}

    @staticmethod
    def last_state(store: Store) -> RoundState | None:
        return RoundState.find(store, _STATE)

    @staticmethod
    def erase_all(store: Store) -> None:
        for key in OF_A_ROUND:
            store.erase(key)

    @classmethod
    def new_round(cls, party: Party, store: Store, state: RoundState) -> "Ledger":
        """The round exists only once it is saved."""
        store.erase(_ROUND)
        return cls(party, store, state)

    @cached_property
    def terms(self) -> Terms:
        return Terms(self.party.plan, self.party.plan_digest, self.state.setup)

    @property
    def accepted(self) -> tuple[str, ...]:
        return self.state.accepted

    @property
    def draw(self) -> Draw:
        state = self.state
        return self.say(
            Draw, nonce=state.nonce, uploads=state.uploads, reserves=state.jury.reserves
        )

    @property
    def sketch_seed(self) -> bytes:
        return derivations.sketch_seed(self.terms.context, self.state.nonce, self.state.uploads)

    @property
    def tag_seed(self) -> bytes:
        return derivations.tag_seed(self.state.nonce)

    @property
    def transcript(self) -> bytes:
        return derivations.transcript(self.terms.context, self.signed_verdict().digest)

    @property
    def _clock(self) -> int:
        return self.state.reputation.rounds

    def if_early(self) -> "Ledger":
        """Return the round as it would be if the early uploads stood."""
        setup = self.state.setup.replace(early=True)
        return Ledger(self.party, self.store, self.state.replace(setup=setup))

    def ahead(self, key: Hashable, work: Callable[[], _Result]) -> Ahead[_Result]:
        """Return work that may begin before a step's replies come. `key` must fix its result."""
        return self._ahead.setdefault(key, Ahead(work))

    def change(self, **changes: object) -> None:
        """Change the state in memory. Only `save` makes it last, so a step ends wholly or not."""
        self.state = self.state.replace(**changes)
        if "setup" in changes:
            vars(self).pop("terms", None)

    def say(self, kind: type[AnyStatement], **fields: object) -> AnyStatement:
        return kind.said(self.scope, COORDINATOR, **fields)

    def exclude(self, texts: Mapping[str, str], cause: Cause) -> None:
        reasons = {site: Reason(text, cause) for site, text in texts.items()}
        self.change(excluded={**self.state.excluded, **reasons})

    def warn(self, *warnings: str) -> None:
        self.change(warnings=(*self.state.warnings, *warnings))

    def remember(self, **changes: object) -> None:
        self.change(reputation=self.state.reputation.replace(**changes))

    def note_of_jury(self, **changes: object) -> None:
        self.change(jury=self.state.jury.replace(**changes))

    def penalties(self, site: str) -> Penalties:
        return self.state.reputation.penalties.get(site, Penalties())

    def set_penalties(self, site: str, penalties: Penalties) -> None:
        self.remember(penalties={**self.state.reputation.penalties, site: penalties})

    def strike(self, reasons: Mapping[str, str]) -> None:
        if not self.party.plan.filter.enforce:
            return
        terms, next_round = self.party.plan.filter.quarantine, self._clock + 1
        for site, reason in reasons.items():
            penalties = self.penalties(site).struck(terms, self._clock, reason)
            out = sum(each.is_out(next_round) for each in self.state.reputation.penalties.values())
            # A rule sees only those present, so round by round it could shut out a majority.
            if not penalties.is_out(next_round) or 2 * (out + 1) < self.party.site_count:
                self.set_penalties(site, penalties)

    def suspend(self, site: str, why: str) -> None:
        terms = self.party.plan.filter.quarantine
        self.set_penalties(site, self.penalties(site).suspended(terms, self._clock, why))
        self.exclude({site: self.penalties(site).notice}, Cause.SUSPENDED)

    def name_liar(self, site: str, lie: str) -> None:
        self.change(liars={**self.state.liars, site: lie})
        self.set_penalties(site, self.penalties(site).expelled(self._clock, lie))
        self.exclude({site: self.penalties(site).notice}, Cause.EXPELLED)

    def notices(self) -> dict[str, str]:
        """Return why each site is kept out, for those that have not been told."""
        penalties = self.state.reputation.penalties
        return {site: str(own.notice) for site, own in penalties.items() if not own.told}

    def save(self) -> None:
        self.state.save(self.store, _STATE)

    def keep(self, step: Step, site: str, signed: Signed, bulk: Bytes) -> None:
        if step in (Step.UPLOAD, Step.OPEN) and len(bulk):
            self.keep_hidden(site, bulk)
        elif step is Step.SKETCH and len(bulk):
            self.store.put(f"{_ROUND}/dealt/{site}", bulk)
        signed.save(self.store, f"{_ROUND}/{step}/{site}")

    def forget(self, step: Step, sites: Iterable[str]) -> None:
        """Drop replies that rode ahead of their step, and turned out not to serve."""
        for site in sites:
            self.store.erase(f"{_ROUND}/{step}/{site}")
            if step is Step.UPLOAD:
                self.store.erase(f"{_ROUND}/hidden/{site}")
                self.store.erase(f"{RELAYED}/rest/{site}")

    def keep_locked(self, site: str, locked: Locked) -> None:
        locked.save(self.store, f"{_ROUND}/locked/{site}")

    def locked_seeds(self) -> dict[str, Locked]:
        """Return what rode with the confirmations. Only what is inside is signed."""
        sent = {s: Locked.find(self.store, f"{_ROUND}/locked/{s}") for s in self.state.asked}
        return {site: own for site, own in sent.items() if own}

    def has_answered(self, step: Step, site: str) -> bool:
        return self.store.get(f"{_ROUND}/{step}/{site}") is not None

    def answered(self, step: Step) -> tuple[str, ...]:
        everyone = dict.fromkeys(
            (*self.state.setup.train.cohort, *self.state.jury.reserves, REFEREE)
        )
        return tuple(site for site in everyone if self.has_answered(step, site))

    def signed(self, step: Step, site: str) -> Signed:
        return Signed.load(self.store, f"{_ROUND}/{step}/{site}")

    def all_signed(self, step: Step, sites: Iterable[str]) -> dict[str, Signed]:
        return {site: self.signed(step, site) for site in sites}

    def present(self) -> tuple[str, ...]:
        """Return the sites that have done all that a verdict needs."""
        return self.answered(Step.SKETCH if self.party.plan.filtered else Step.UPLOAD)

    def signed_verdict(self) -> Signed:
        if self.state.verdict is None:
            raise SecAggError("the round has no verdict yet")
        return self.state.verdict

    def require_minimum(self, sites: Collection[str], what: str) -> None:
        if len(sites) < (fewest := self.party.plan.min_sites):
            raise RoundAborted(f"too few sites: {len(sites)} {what}, and the plan needs {fewest}")

    def reply(self, kind: type[AnyStatement], site: str) -> AnyStatement:
        return kind.unpack(self.signed(_STEP_OF[kind], site).body)

    def replies(self, kind: type[AnyStatement]) -> dict[str, AnyStatement]:
        return {site: self.reply(kind, site) for site in self.answered(_STEP_OF[kind])}

    def keep_hidden(self, party: str, hidden: Bytes) -> None:
        self.store.put(f"{_ROUND}/hidden/{party}", hidden)

    def has_hidden(self, site: str) -> bool:
        """Return whether its upload is here, and not only in a relay's sum."""
        return self.store.get(f"{_ROUND}/hidden/{site}") is not None

    def hidden(self, site: str) -> Bytes:
        return stored(self.store, f"{_ROUND}/hidden/{site}")

    def dealt(self, site: str) -> Bytes:
        """Return the shares of a site's sketch, each sealed to its juror."""
        return stored(self.store, f"{_ROUND}/dealt/{site}")

    def keep_hidden_sum(self, ciphertexts: Iterable[bytes], size: int) -> None:
        with self.store.writer(f"{_ROUND}/hidden/{COORDINATOR}", size) as write:
            for ciphertext in ciphertexts:
                write(ciphertext)

    def erase_hidden(self) -> None:
        while self._ahead:  # a round that was given up has no use for it
            self._ahead.popitem()[1].made()
        self.store.erase(f"{_ROUND}/hidden")
        self.store.erase(f"{_ROUND}/dealt")
        self.store.erase(RELAYED)

    def keep_sum(self, total: Words) -> None:
        self.store.put(f"{_ROUND}/sum", raw(total))

    def opened_sum(self) -> Words:
        return np.frombuffer(stored(self.store, f"{_ROUND}/sum"), WORD)
