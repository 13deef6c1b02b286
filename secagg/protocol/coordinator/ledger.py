"""What the coordinator has stored of the current round: its state, and each verified reply."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import ClassVar, TypeVar

import numpy as np

from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import WORD, Words
from secagg.errors import RoundAborted, SecAggError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.bisection import Search
from secagg.protocol.coordinator.directory import RUN
from secagg.protocol.coordinator.penalties import Standing
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.store import Store
from secagg.protocol.terms import Opening, Terms
from secagg.protocol.wire import MAX_MEMORY, Record, Signed, Statement, stored
from secagg.tensors.layout import raw

_Statement = TypeVar("_Statement", bound=Statement)
_STATE = f"{RUN}/state"
_ROUND = f"{RUN}/round"
TREND = f"{RUN}/trend"
OF_A_ROUND = (_STATE, _ROUND, TREND)
_STEP_OF = {move.reply: step for step, move in MOVES.items()}


class Reputation(Record):
    """What each round hands to the next. It goes by sites' names, not by their connections."""

    memory: dict[str, float] = {}  # the filter's, unless a referee keeps it
    standings: dict[str, Standing] = {}
    search: Search = Search()
    trend: str = ""  # the key under which it is stored
    rounds: int = 0  # of training: quarantine is counted in these, and not in tallies
    uploads: int = 0  # the rounds in which any site was asked for one


class RoundState(Record):
    max_items: ClassVar[int] = MAX_MEMORY

    nonce: bytes
    opening: Opening
    reputation: Reputation
    train: Signed
    step: str | None
    asked: tuple[str, ...]
    lost: dict[str, str] = {}  # those asked in this step whose reply was missing or bad
    excluded: dict[str, str] = {}
    uploads: dict[str, bytes] = {}
    verdict: Signed | None = None
    accepted: tuple[str, ...] = ()
    flagged: dict[str, str] = {}
    scores: dict[str, dict[str, float]] = {}
    liars: dict[str, str] = {}
    failure: str | None = None
    repeat_with: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Ledger:
    def __init__(self, party: Party, store: Store, state: RoundState | None = None) -> None:
        self.store = store
        self.state = state or RoundState.load(store, _STATE)
        self.party = party.in_round(self.state.opening.train)
        self.scope = self.state.opening.train.scope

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
        return Terms(self.party.plan, self.party.plan_digest, self.state.opening)

    @property
    def accepted(self) -> tuple[str, ...]:
        return self.state.accepted

    @property
    def sketch_seed(self) -> bytes:
        return derivations.sketch_seed(self.terms.context, self.state.nonce, self.state.uploads)

    @property
    def transcript(self) -> bytes:
        return derivations.transcript(self.terms.context, self.signed_verdict().digest)

    @property
    def _clock(self) -> int:
        return self.state.reputation.rounds

    def change(self, **changes: object) -> None:
        """Changes last only once they are saved, so a step ends wholly or not at all."""
        self.state = self.state.replace(**changes)
        if "opening" in changes:
            vars(self).pop("terms", None)

    def exclude(self, reasons: dict[str, str]) -> None:
        self.change(excluded={**self.state.excluded, **reasons})

    def warn(self, *warnings: str) -> None:
        self.change(warnings=(*self.state.warnings, *warnings))

    def remember(self, **changes: object) -> None:
        self.change(reputation=self.state.reputation.replace(**changes))

    def standing(self, site: str) -> Standing:
        return self.state.reputation.standings.get(site, Standing())

    def set_standing(self, site: str, standing: Standing) -> None:
        self.remember(standings={**self.state.reputation.standings, site: standing})

    def strike(self, reasons: Mapping[str, str]) -> None:
        if not self.party.plan.filter.enforce:
            return
        terms, next_round = self.party.plan.filter.quarantine, self._clock + 1
        for site, reason in reasons.items():
            standing = self.standing(site).struck(terms, self._clock, reason)
            out = sum(each.is_out(next_round) for each in self.state.reputation.standings.values())
            # A rule sees only those present, so round by round it could shut out a majority.
            if not standing.is_out(next_round) or 2 * (out + 1) < self.party.site_count:
                self.set_standing(site, standing)

    def suspend(self, site: str, cause: str) -> None:
        terms = self.party.plan.filter.quarantine
        self.set_standing(site, self.standing(site).suspended(terms, self._clock, cause))
        self.exclude({site: self.standing(site).notice})

    def name_liar(self, site: str, lie: str) -> None:
        self.change(liars={**self.state.liars, site: lie})
        self.set_standing(site, self.standing(site).expelled(self._clock, lie))
        self.exclude({site: self.standing(site).notice})

    def notices(self) -> dict[str, str]:
        standings = self.state.reputation.standings
        return {site: standing.notice for site, standing in standings.items() if not standing.told}

    def save(self) -> None:
        self.state.save(self.store, _STATE)

    def keep(self, step: Step, site: str, signed: Signed, bulk: Bytes) -> None:
        if step in (Step.UPLOAD, Step.OPEN):
            self.store.put(f"{_ROUND}/hidden/{site}", bulk)
        signed.save(self.store, f"{_ROUND}/{step}/{site}")

    def has_answered(self, step: Step, site: str) -> bool:
        return self.store.get(f"{_ROUND}/{step}/{site}") is not None

    def answered(self, step: Step) -> tuple[str, ...]:
        everyone = (*self.state.opening.train.cohort, REFEREE)
        return tuple(site for site in everyone if self.has_answered(step, site))

    def signed(self, step: Step, site: str) -> Signed:
        return Signed.load(self.store, f"{_ROUND}/{step}/{site}")

    def all_signed(self, step: Step, sites: Iterable[str]) -> dict[str, Signed]:
        return {site: self.signed(step, site) for site in sites}

    def present(self) -> tuple[str, ...]:
        """The sites that did all that a verdict needs."""
        return self.answered(Step.SKETCH if self.party.plan.filtered else Step.UPLOAD)

    def signed_verdict(self) -> Signed:
        if self.state.verdict is None:
            raise SecAggError("the round has no verdict yet")
        return self.state.verdict

    def vanished_uploads(self) -> dict[str, say.Upload]:
        """The uploads of accepted sites that did not reveal their seeds."""
        silent = (site for site in self.accepted if not self.has_answered(Step.UNMASK, site))
        return {site: self.reply(say.Upload, site) for site in silent}

    def require_minimum(self, sites: Collection[str], what: str) -> None:
        if len(sites) < (fewest := self.party.plan.min_sites):
            raise RoundAborted(f"too few sites: {len(sites)} {what}, and the plan needs {fewest}")

    def reply(self, kind: type[_Statement], site: str) -> _Statement:
        return kind.unpack(self.signed(_STEP_OF[kind], site).body)

    def replies(self, kind: type[_Statement]) -> dict[str, _Statement]:
        return {site: self.reply(kind, site) for site in self.answered(_STEP_OF[kind])}

    def hidden(self, site: str) -> Bytes:
        return stored(self.store, f"{_ROUND}/hidden/{site}")

    def keep_encrypted_sum(self, ciphertexts: Iterable[bytes], size: int) -> None:
        with self.store.writer(f"{_ROUND}/hidden/{COORDINATOR}", size) as write:
            for ciphertext in ciphertexts:
                write(ciphertext)

    def encrypted_sum(self) -> Bytes:
        return self.hidden(COORDINATOR)

    def erase_hidden(self) -> None:
        self.store.erase(f"{_ROUND}/hidden")

    def keep_sum(self, total: Words) -> None:
        self.store.put(f"{_ROUND}/sum", raw(total))

    def opened_sum(self) -> Words:
        return np.frombuffer(stored(self.store, f"{_ROUND}/sum"), WORD)
