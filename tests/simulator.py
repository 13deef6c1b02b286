"""The real machines wired together, so that a test can stop them anywhere and make a party lie."""

import time
from dataclasses import replace

import numpy as np
import pytest

from secagg.crypto.hashing import digest
from secagg.crypto.signing import SigningKey
from secagg.enrolment.planning import draft_plan, parties_in_memory
from secagg.errors import SecAggError
from secagg.protocol.coordinator.directory import start_run
from secagg.protocol.coordinator.enrolment import Enrolment
from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.round import Round
from secagg.protocol.derivations import bulk_digest
from secagg.protocol.messages import Upload
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.referee.machine import Referee
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site.contribution import CHANGE, Assignment, Update
from secagg.protocol.site.machine import Progress, Site
from secagg.protocol.steps import MOVES, RIDES
from secagg.protocol.store import MemoryStore
from secagg.protocol.wire import Packet, Signed
from secagg.tensors.layout import kind_of

MODEL = digest("a model")
SEEDED_SCHEMES = ["mask", pytest.param("mk-ckks", marks=pytest.mark.long)]


def name(site):
    return site if isinstance(site, str) else f"site-{site}"


def names(*sites):
    return tuple(map(name, sites))


def read(kind, packet):
    return kind.unpack(Signed.unpack(packet.message).body)


class Simulator:
    """Every machine is built anew from its store for every message."""

    scheme = "mask"

    def __init__(
        self, sites=5, rule="none", store=lambda party: MemoryStore(), format=None, **plan
    ):
        plan = {"scheme": self.scheme, "colluders": 1, "min_sites": None, **plan}
        if plan["scheme"] != "ckks" and not plan.get("referee"):
            plan.setdefault("judge", "coordinator")  # whose sketches a test can read and rewrite
        self.plan = draft_plan(sites, filter=rule, **plan)
        self.plan = self.plan.replace(format=format or self.plan.format)
        self.names = list(self.plan.sites)
        self.now = time.time()
        self.roots = {name: SigningKey.generate() for name in self.plan.organisations}
        self.parties = {
            who: replace(party, clock=lambda: self.now)
            for who, party in parties_in_memory(self.plan, self.now, self.roots).items()
        }
        self.stores = {who: store(who) for who in self.parties}
        self.aliases = {}  # addresses that are not their site's name
        self.lies = {}
        self.passengers = True
        self.silent = {}
        self.sent = []  # (site, request)
        self.received = []  # (site, reply)
        self.assignments = {}
        self.machine = self.model = None
        start_run(*self.coordinator)

    @property
    def coordinator(self):
        return self.parties[COORDINATOR], self.stores[COORDINATOR]

    @property
    def ledger(self):
        return Ledger(*self.coordinator)

    def session(self, site):
        return Session.load(self.stores[name(site)], SESSION)

    def change(self, who, **changes):
        self.parties[name(who)] = replace(self.parties[name(who)], **changes)

    def begin_enrolment(self, addresses=None):
        Enrolment.begin(*self.coordinator, addresses or self.plan.members)
        self.machine = lambda: Enrolment(*self.coordinator)
        return self

    def enrol(self, addresses=None):
        return self.begin_enrolment(addresses).run_until(None).machine().directory

    def begin(
        self, updates=None, weights=None, metrics=None, addresses=None, tally=False, model=None
    ):
        """By default the sites hold 1, 2, 3 and so on."""
        ready = self.enrol(addresses).ready
        count, self.model = len(self.names), model
        if updates is None:
            updates = [np.full(100, index + 1.0) for index in range(count)]
        updates = [each if isinstance(each, dict) else {"x": each} for each in updates]
        for index, site in enumerate(self.names):
            weight = weights[index] if weights else 1
            update = Update(updates[index], None, weight, metrics[index] if metrics else {}, model)
            self.assignments[site] = Assignment(MODEL, lambda update=update: update, tally=tally)
        tensors = tuple((key, v.shape, kind_of(key, v.dtype)) for key, v in updates[0].items())
        Round.begin(*self.coordinator, set(ready.values()) - {REFEREE}, tensors, MODEL, tally=tally)
        self.machine = lambda: Round(*self.coordinator)
        return self

    def run_until(self, step):
        """Stop just before the requests of `step` go out, for which nothing of it may ride."""
        passengers = self.passengers
        self.passengers &= step not in RIDES.values()
        while self.machine().step not in (step, None):
            for site, request in self.machine().requests().items():
                self.machine().receive(site, self._reply(site, request))
            self.machine().advance()
        self.passengers = passengers
        assert self.machine().step == step
        return self

    def finish(self):
        return self.run_until(None).machine().outcome(self.model)

    def ask(self, site, packet=None):
        """Hand a site a request, by default the genuine one. The coordinator hears nothing."""
        site = name(site)
        if site == REFEREE:
            return Referee(self.parties[site], self.stores[site]).handle(
                packet or self.request(site)
            )
        machine = Site(self.parties[site], self.stores[site])
        return machine.handle(packet or self.request(site), self.assignments.get(site))

    def request(self, site=0):
        return self.machine().requests()[name(site)]

    def statement(self, site=0):
        request = self.request(site)
        return read(MOVES[request.step].request, request)

    def forge(self, site=0, **changes):
        """The current request, changed and signed by a dishonest coordinator."""
        request = self.request(site)
        return self.packet(request.step, self.statement(site).replace(**changes), request.bulk)

    def packet(self, step, statement, bulk=b""):
        signed = statement.sign(self.parties[statement.sender].key)
        return Packet(step, statement.round, signed.pack(), bulk)

    def lie(self, site, step, change):
        """`change` maps the site's statement to the one that it signs instead."""

        def resign(reply):
            said = change(read(MOVES[step].reply, reply))
            if step == "blame":
                self._remember(site, claim_hashes=said.hashes)
            return self.packet(step, said, reply.bulk)

        return self.tamper(site, step, resign)

    def lie_in_announcement(self, site, change):
        """Like `lie`, but the site goes on to upload under what it said."""

        def remembered(said):
            self._remember(site, announcement=(said := change(said)).digest)
            return said

        return self.lie(site, "train", remembered)

    def tamper(self, site, step, change):
        """`change` maps the site's packet to the one that arrives."""
        self.lies[name(site), step] = change
        return self

    def replace_upload(self, site, change):
        """`change` maps the site's hidden update to the one that it sends and signs for."""

        def resign(packet):
            bulk, upload = change(bytes(packet.bulk)), read(Upload, packet)
            hidden = bulk_digest(upload.context, upload.sender, bulk)
            self._remember(site, upload=hidden)
            return self.packet("upload", upload.replace(hidden=hidden), bulk)

        return self.tamper(site, "upload", resign)

    def add_to_upload(self, site, error):
        def add(bulk):
            words = np.frombuffer(bulk, np.int32).astype(np.int64)
            words[list(error)] += list(error.values())
            return words.astype(np.int32).tobytes()

        return self.replace_upload(site, add)

    def replace_change(self, site, values):
        """Put another update in a site's store, with no tag that would give it away."""
        self.stores[name(site)].put(CHANGE, values.tobytes())
        self._remember(site, tagged=None)

    def _remember(self, site, **changes):
        """Make a lying site's own machine go along with what it really sent."""
        store = self.stores[name(site)]
        progress = Progress.load(store, "progress")
        progress.replace(state=progress.state.replace(**changes)).save(store, "progress")

    def drop(self, site, step):
        steps = list(MOVES)
        self.silent[name(site)] = steps[steps.index(step) :]
        return self

    def replies(self, step):
        kind = MOVES[step].reply
        sent = {site: read(kind, reply) for site, reply in self.received if reply.step == step}
        return sent or self.ledger.replies(kind)  # which rode with those of an earlier step

    def _reply(self, site, request):
        if request.step in self.silent.get(site, ()):
            return Failure("dropped out")
        self.sent.append((site, request))
        try:
            reply = self.ask(self.aliases.get(site, site), request)
        except SecAggError as error:
            return Failure.of(error)
        # A site that is to lie or vanish in a step lets nothing of that step ride ahead.
        ahead = RIDES.get(request.step)
        if not self.passengers or (site, ahead) in self.lies or ahead in self.silent.get(site, ()):
            reply = reply.alone()
        reply = self.lies.get((site, request.step), lambda same: same)(reply)
        self.received.append((site, reply))
        return reply
