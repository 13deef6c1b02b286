"""The parties that the search attacks: real machines, watched so that the truth is known."""

import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from unittest import mock

import numpy as np

from secagg.crypto import multi_key
from secagg.crypto.hashing import digest, sha256
from secagg.crypto.masks import Masker
from secagg.crypto.shared_vectors import Sharing
from secagg.crypto.signing import SIGNATURE_BYTES, SigningKey, VerifyingKey
from secagg.enrolment.planning import draft_plan, parties_in_memory, site_names
from secagg.errors import SecAggError, VerificationError
from secagg.protocol import graph
from secagg.protocol import messages as say
from secagg.protocol.judges.jury.trial import Trial
from secagg.protocol.lock import Lock
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.referee.machine import Referee
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site.contribution import EXTRAS, Assignment, Update
from secagg.protocol.site.machine import Site
from secagg.protocol.site.round import SiteRound
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.store import MemoryStore
from secagg.protocol.wire import RUN_BYTES, Packet, Scope, Signed

TENSORS = {"a": 64, "b": 32}
OWN_METRIC = "only the first site's"
WATCHING = {"rule": "auto", "enforce": False}  # so that the coordinator chooses who is accepted


@dataclass(frozen=True)
class Setting:
    """A kind of federation. Its last `colluders` sites work with the coordinator."""

    sites: int
    colluders: int = 1
    scheme: str = "mask"
    judge: str | None = None  # None for no filter
    reach: int | None = None  # of a ring, which real cohorts form only from 22 sites on
    relays: int = 0  # which the coordinator plays itself

    @property
    def names(self):
        return site_names(self.sites)

    @property
    def honest(self):
        return self.names[: self.sites - self.colluders]


@dataclass(frozen=True)
class Persona:
    """What a colluder says of itself."""

    size: float = 1.0
    weight: float = 1.0
    has_metric: bool = True
    unpaired: tuple[str, ...] = ()


PLAIN = Persona()


@dataclass
class Truth:
    """What a machine hid last. The tracker uses it only to name what it has derived."""

    plain: np.ndarray | None = None
    masks: tuple = ()
    polynomials: np.ndarray | None = None
    trial: Trial | None = None  # no secret
    locks: dict = field(default_factory=dict)  # by the answer that each shuts; no secret


@dataclass(frozen=True)
class Reply:
    """A party's answer, as it travelled and as it reads."""

    signed: Signed
    said: object
    bulk: bytes = b""
    truth: Truth = field(default_factory=Truth)
    passenger: bytes = b""

    @property
    def early_upload(self):
        if not (self.passenger and isinstance(self.said, say.Announcement)):
            return None
        signed = Signed.unpack(self.passenger)
        return Reply(signed, say.Upload.unpack(signed.body), self.bulk, self.truth)


class PowerCut(Exception):
    """The machine stopped between two writes, and so before it replied."""


class FragileStore(MemoryStore):
    """A store whose machine can be made to stop after some more writes, or lose what it kept."""

    writes_left = None
    _unflushed = frozenset()

    def copy(self):
        twin = FragileStore()
        twin._values = dict(self._values)
        return twin

    def writer(self, key, size, *, durable=True):
        self._unflushed = self._unflushed - {key} if durable else self._unflushed | {key}
        return super().writer(key, size)

    def tear(self, whole_extras):
        """Leave zeros in place of what was not flushed, as a power cut can."""
        spared = {EXTRAS} if whole_extras else set()
        for key in (self._unflushed & self._values.keys()) - spared:
            self._values[key] = bytes(len(self._values[key]))

    def put(self, key, value):
        self._write(partial(super().put, key, value))

    def erase(self, key):
        self._write(partial(super().erase, key))

    def _write(self, write):
        if self.writes_left != 0:
            write()
        if self.writes_left is not None:
            self.writes_left -= 1
            if self.writes_left <= 0:
                self.writes_left = None
                raise PowerCut


_truth = Truth()


@contextmanager
def watched(setting):
    """Note what the machines hide, from the calls that hide it.

    A hash stands in for each signature, which would take half of the time. It binds the same key,
    label and bytes, and the attacker signs only through `Federation.sign`.
    """
    make_masker, encode, draw = Masker.__init__, SiteRound.encoded, Sharing.polynomials
    shut, add_keys, deal = Lock.shut, multi_key.key_of, Trial.deal

    def masker(self, masks, start=0):
        _truth.masks = tuple(masks)
        make_masker(self, _truth.masks, start)

    def key_of(masks):
        _truth.masks = tuple(masks)
        return add_keys(_truth.masks)

    def encoded(self, group=None):
        chunks = [chunk.copy() for chunk in encode(self, group)]
        if group is None:
            _truth.plain = np.concatenate(chunks)
        return iter(chunks)

    def polynomials(self, values):
        drawn = draw(self, values)
        _truth.polynomials = drawn[0]
        return drawn

    def dealt(self, *given):
        _truth.trial = self
        return deal(self, *given)

    def locked(self, *given):
        shut_up = shut(self, *given)
        _truth.locks[shut_up.answer] = self
        return shut_up

    def sign(key, label, data):
        return _stamp(key.public, label, data)

    def verify(key, signature, label, data):
        if signature != _stamp(key, label, data):
            raise VerificationError("its signature does not verify")

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(SigningKey, "sign", sign))
        stack.enter_context(mock.patch.object(VerifyingKey, "verify", verify))
        stack.enter_context(mock.patch.object(Masker, "__init__", masker))
        stack.enter_context(mock.patch.object(multi_key, "key_of", key_of))
        stack.enter_context(mock.patch.object(SiteRound, "encoded", encoded))
        stack.enter_context(mock.patch.object(Sharing, "polynomials", polynomials))
        stack.enter_context(mock.patch.object(Trial, "deal", dealt))
        stack.enter_context(mock.patch.object(Lock, "shut", locked))
        if setting.reach:
            stack.enter_context(mock.patch.object(graph, "reach", lambda *_: setting.reach))
        yield


def _stamp(key, label, data):
    return sha256(key.raw + label.encode() + sha256(data)).ljust(SIGNATURE_BYTES)


class Federation:
    """The parties of one example. Every machine is built anew from its store for every message."""

    def __init__(self, setting, parties):
        self.setting, self.parties, self.plan = setting, parties, parties[COORDINATOR].plan
        self.honest = setting.honest
        self.colluders = [site for site in setting.names if site not in self.honest]
        self.stores = {
            name: FragileStore() for name in self.plan.members if name not in self.plan.relays
        }
        self.truths = defaultdict(Truth)  # kept, since a reply may first arrive as a repeat
        self.run = int(time.time() * 1e6).to_bytes(8).ljust(RUN_BYTES, b"\0")
        self.version, self.roster, self.halves = 0, b"", {}

    @classmethod
    def enrolled(cls, setting):
        """Return a copy of one that was enrolled once, since that costs more than a round."""
        first = _enrolled(setting)
        twin = cls(setting, first.parties)
        stores = {name: store.copy() for name, store in first.stores.items()}
        vars(twin).update(vars(first), stores=stores, truths=twin.truths)
        return twin

    def enrol(self, new_run):
        if new_run:
            self.run = (int.from_bytes(self.run) + 1).to_bytes(RUN_BYTES)
        own, self.version = self.parties[COORDINATOR], self.version + 1
        lists = {organisation: each.signed for organisation, each in own.revocations.items()}
        joins = self._to_all(
            Step.HELLO,
            token=own.token,
            revocations=lists[COORDINATOR],
            plan=own.plan_digest,
            challenge=digest("challenge"),
        )
        signed = {name: reply.signed for name, reply in joins.items()}
        roster = {"version": self.version, "joins": signed, "revocations": lists}
        self.halves = {n: r.said.halves for n, r in self._to_all(Step.ROSTER, **roster).items()}
        self.roster = say.Roster.said(Scope(self.run), COORDINATOR, **roster).digest
        for name in self.halves:
            self.pair(name)

    def pair(self, site, withheld=()):
        halves = {
            peer: dealt[site]
            for peer, dealt in self.halves.items()
            if site in dealt and peer not in withheld
        }
        request = self.request(Step.PAIR, Scope(self.run), roster=self.roster, halves=halves)
        self.ask(site, request)

    def request(self, step, scope, bulk=b"", **fields):
        return packet(step, scope, self.sign(COORDINATOR, MOVES[step].request, scope, fields), bulk)

    def sign(self, signer, kind, scope, fields):
        assert signer in (COORDINATOR, *self.colluders), "the attacker has no other keys"
        return kind.said(scope, signer, **fields).sign(self.parties[signer].key)

    def session(self, colluder):
        assert colluder in self.colluders
        return Session.load(self.stores[colluder], SESSION)

    def ask(self, name, request, store=None, persona=PLAIN):
        """Return a party's reply, or None if it refuses or its power is cut."""
        global _truth
        party, store, _truth = self.parties[name], store or self.stores[name], self.truths[name]
        try:
            if name == REFEREE:
                reply = Referee(party, store).handle(request)
            else:
                reply = Site(party, store).handle(request, _assignment(name, request, persona))
        except (SecAggError, PowerCut):
            return None
        finally:
            truth, _truth = replace(_truth), Truth()
        signed = Signed.unpack(reply.message)
        said = MOVES[reply.step].reply.unpack(signed.body)
        return Reply(signed, said, bytes(reply.bulk), truth, reply.passenger)

    def _to_all(self, step, **fields):
        request = self.request(step, Scope(self.run), **fields)
        replies = {name: self.ask(name, request) for name in self.stores}
        return {name: reply for name, reply in replies.items() if reply}


def weight_of(site):
    return 1.0 + int(site[-1]) % 2


def packet(step, scope, signed, bulk=b""):
    return Packet(step, scope.round, signed.pack(), bulk)


def statement_in(request):
    return MOVES[request.step].request.unpack(Signed.unpack(request.message).body)


@cache
def _enrolled(setting):
    by_referee = setting.judge == REFEREE
    plan = draft_plan(
        setting.sites,
        scheme=setting.scheme,
        filter=WATCHING if setting.judge else "none",
        colluders=setting.colluders,
        min_sites=None,
        referee=by_referee,
        judge=None if by_referee else setting.judge,
        relays=setting.relays,
    )
    federation = Federation(setting, parties_in_memory(plan, time.time()))
    federation.enrol(new_run=False)
    return federation


def _assignment(site, request, persona):
    if request.step != Step.TRAIN:
        return None
    train, number = statement_in(request), int(site.split("-")[1])

    def update():
        draw = np.random.default_rng([number, train.round, train.run[-1]])
        # The first site's update is the largest, so that a coarse scale would leave it alone.
        size = persona.size * (8 if number == 0 else 1)
        tensors = {name: size * draw.uniform(-1, 1, count) for name, count in TENSORS.items()}
        metrics = {"loss": draw.uniform(1, 2)} if persona.has_metric else {}
        metrics |= {OWN_METRIC: 1.5} if number == 0 else {}
        return Update(tensors, None, persona.weight * weight_of(site), metrics)

    return Assignment(train.model, update, tally=train.tally)
