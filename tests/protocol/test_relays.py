"""Relays add uploads up, and whatever one does, a filtered round gives the right mean."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from secagg.crypto.hashing import sha256
from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.relay import Relay
from secagg.protocol.site.contribution import CHANGE
from secagg.protocol.wire import Packet, Signed
from tests.protocol.test_blame import cover_up
from tests.simulator import Simulator, name, names, read

SITES, SIZE = 6, 3000


class Relayed(Simulator):
    """Even sites leave their uploads with relay-0, and odd ones with relay-1."""

    def __init__(self, rule="norm", **plan):
        super().__init__(SITES, rule, relays=2, **plan)
        self.held = {}
        self.bulk = Counter()  # the bytes that reach the coordinator, by sender

    def ask(self, site, packet=None):
        site, packet = name(site), packet or self.request(site)
        if site not in self.plan.relays:
            return super().ask(site, packet)
        relay = Relay(self.parties[site], self.stores[site], lambda of, *_: self.held.get(of))
        return relay.handle(packet)

    def _reply(self, site, request):
        reply = super()._reply(site, request)
        if isinstance(reply, Failure):
            return reply
        assert len(reply.bulk) <= request.room
        assert request.step == "sketch" or len(reply.bulk) in (0, request.room)
        relay = f"relay-{int(site[-1]) % 2}" if site in self.names else None
        if len(reply.bulk) and request.relayed and relay in request.relays:
            self.held[site] = bytes(reply.bulk)
            reply = replace(reply, bulk=reply.bulk[request.relayed :], via=relay)
            reply = self.lies.get((site, "relaying"), lambda same: same)(reply)
        self.bulk[site] += len(reply.bulk) * (request.step != "sketch")
        return reply

    def round(self, attacker=None, **more):
        self.bulk.clear()
        self.sent.clear()
        rng = np.random.default_rng(len(self.received))
        self.updates = list(1 + rng.standard_normal((SITES, SIZE), np.float32))
        if attacker is not None:  # whose announced size does not give it away
            self.updates[attacker] = self.updates[attacker] * -1
        counted = [{"x": each, "n": np.array(at)} for at, each in enumerate(self.updates)]
        return self.begin(counted, **more).finish()

    def is_right(self, outcome, without=()):
        kept = [at for at in range(SITES) if at not in without]
        assert tuple(outcome.weights) == names(*kept), outcome.why
        mean = np.mean([self.updates[at] for at in kept], axis=0)
        return np.allclose(outcome.average.change["x"], mean, atol=1e-4)

    def whole_uploads(self):
        return sorted(site for site in self.names if self.bulk[site] > SIZE)

    def change_sum(self, change, relay="relay-0", single=False):
        """Have a relay sign another sum of all its uploads, or else another single upload."""

        def resign(packet):
            said = read(say.Gathered, packet)
            if (len(packet.bulk) > 4 * SIZE) != single:
                return packet
            words = change(np.frombuffer(packet.bulk, np.int32).copy())
            if isinstance(words, Failure):
                return words
            return self.packet("gather", said.replace(sum=sha256(words.tobytes())), words.tobytes())

        return self.tamper(relay, "gather", resign)


def altered(words):
    words[7] += 2**20
    return words


def said_of(outcome, relay="relay-0"):
    return " ".join(each for each in outcome.warnings if each.startswith(relay))


JUDGES = pytest.mark.parametrize("judge", [{}, {"judge": "sites"}, {"referee": True}], ids=str)


@JUDGES
def test_the_coordinator_gets_only_sums_the_long_way_and_the_short(judge):
    federation = Relayed(**judge)
    for takes_upload_trip in (True, False):
        assert federation.is_right(outcome := federation.round())
        assert outcome.average.change["n"] == pytest.approx(2.5)
        assert (federation.whole_uploads(), said_of(outcome)) == ([], "")
        assert federation.bulk["relay-0"] == federation.bulk["relay-1"] == 4 * SIZE
        assert any(each.step == "upload" for _, each in federation.sent) == takes_upload_trip


@pytest.mark.parametrize("bits", [32, 16])
def test_with_no_filter_the_mean_has_the_bits_that_it_has_without_relays(bits):
    relayed, direct = Relayed("none", bits=bits), Simulator(SITES, bits=bits)
    updates = [np.arange(SIZE + 1, dtype=np.float32) % (7 + at) for at in range(SITES)]
    for _ in range(2):
        ours, theirs = (each.begin(updates).finish().average.change for each in (relayed, direct))
        assert np.array_equal(ours["x"], theirs["x"])
    assert relayed.whole_uploads() == []


def test_every_sum_arrives_before_the_map_is_drawn():
    federation = Relayed()
    federation.round()
    federation.round()
    steps = [each.step for _, each in federation.sent]
    assert steps.count("gather") == 2 and "gather" not in steps[steps.index("sketch") :]


@JUDGES
def test_a_rejected_upload_is_fetched_alone_and_taken_out(judge):
    federation = Relayed("auto", **judge)
    assert federation.is_right(federation.round(attacker=2), without=[2])
    assert federation.whole_uploads() == []
    assert 8 * SIZE < federation.bulk["relay-0"] < 9 * SIZE


@JUDGES
def test_a_relay_that_alters_its_sum_is_named_and_no_site_is_blamed(judge):
    federation = Relayed(**judge).change_sum(altered)
    assert federation.is_right(outcome := federation.round())
    assert "expelled" in said_of(outcome) and "do not add up" in said_of(outcome)
    assert not (outcome.excluded or said_of(outcome, "relay-1"))
    assert "blame" not in {each.step for _, each in federation.sent}
    assert federation.is_right(federation.round())
    assert federation.whole_uploads() == list(names(0, 2, 4))


def test_a_relay_that_drops_an_upload_from_the_sum_that_it_signs_is_named():
    federation = Relayed()
    federation.change_sum(lambda sum_: sum_ - np.frombuffer(federation.held["site-2"], "i4", SIZE))
    assert federation.is_right(outcome := federation.round())
    assert "expelled" in said_of(outcome)


def test_a_relay_that_replays_an_earlier_sum_is_named():
    federation, sums = Relayed(), []
    federation.change_sum(lambda words: sums.append(words) or sums[0])
    assert said_of(federation.round()) == ""
    assert federation.is_right(outcome := federation.round())
    assert "expelled" in said_of(outcome)


def test_a_relay_that_replays_an_earlier_reply_is_bypassed():
    federation, replies = Relayed(), []
    federation.tamper("relay-0", "gather", lambda reply: replies.append(reply) or replies[0])
    federation.round()
    assert federation.is_right(outcome := federation.round())
    assert "it is for round 1, not 2" in said_of(outcome)


@pytest.mark.parametrize(
    "change, why",
    [
        (lambda said: said.replace(request=bytes(32)), "another request"),
        (lambda said: said.replace(uploads={**said.uploads, "site-1": bytes(32)}), "another req"),
        (lambda said: said.replace(sum=bytes(32)), "not the one that it signed"),
        (lambda said: said.replace(uploads={}), "not the one that it signed"),
    ],
)
def test_a_sum_that_is_not_the_one_asked_for_is_bypassed(change, why):
    federation = Relayed().lie("relay-0", "gather", change)
    assert federation.is_right(outcome := federation.round())
    assert why in said_of(outcome)


def test_a_silent_relay_is_bypassed_and_used_again_after_its_suspension():
    federation = Relayed(rule={"rule": "norm", "quarantine": {"rounds": 1}})
    federation.drop("relay-0", "gather")
    assert federation.is_right(outcome := federation.round())
    assert "suspended until round 3: it gave no sum" in said_of(outcome)
    federation.silent.clear()
    for direct in (names(0, 2, 4), ()):
        assert federation.is_right(federation.round())
        assert federation.whole_uploads() == list(direct)


def test_a_relay_that_is_not_connected_is_not_offered():
    federation = Relayed()
    assert federation.is_right(federation.round(addresses=[*federation.names, "relay-1"]))
    assert federation.whole_uploads() == list(names(0, 2, 4))


@pytest.mark.parametrize("spoil", [lambda _: None, lambda held: b"\1" + held[1:-1] + b"\1"])
@pytest.mark.parametrize("rounds_before", [0, 1])
def test_an_upload_that_the_relay_lacks_comes_directly_and_nobody_is_blamed(spoil, rounds_before):
    federation = Relayed()
    for _ in range(rounds_before):
        federation.round()

    def lose(reply):
        federation.held["site-2"] = spoil(federation.held["site-2"])
        return reply

    assert federation.is_right(outcome := federation.tamper(2, "relaying", lose).round())
    assert said_of(outcome) == "relay-0 lacked the upload of site-2, which came directly"


def test_a_site_whose_upload_is_nowhere_is_left_out():
    federation = Relayed()
    federation.round()

    def vanish(reply):
        del federation.drop(2, "upload").held["site-2"]
        return reply

    outcome = federation.tamper(2, "relaying", vanish).round()
    assert federation.is_right(outcome, without=[2])
    assert "is not at relay-0" in outcome.excluded_texts["site-2"]


@pytest.mark.parametrize("give", [lambda _: Failure("late"), altered], ids=["nothing", "altered"])
@pytest.mark.parametrize("attacker_helps", [True, False])
def test_a_relay_cannot_keep_a_rejected_upload_in_the_sum(give, attacker_helps):
    federation = Relayed("auto").change_sum(give, single=True)
    federation.round()
    if not attacker_helps:
        federation.tamper(2, "confirm", lambda reply: federation.drop(2, "upload") and reply)
    assert federation.is_right(outcome := federation.round(attacker=2), without=[2])
    assert "withheld the upload of site-2" in said_of(outcome)
    assert federation.whole_uploads() == list(names(2) if attacker_helps else names(0, 4))


def test_a_relay_that_alters_and_withholds_is_bypassed():
    federation = Relayed().change_sum(altered)
    alter = federation.lies["relay-0", "gather"]
    federation.change_sum(lambda _: Failure("late"), single=True)
    withhold = federation.lies["relay-0", "gather"]
    federation.tamper("relay-0", "gather", lambda reply: withhold(alter(reply)))
    assert federation.is_right(outcome := federation.round())
    assert "expelled" in said_of(outcome)


def test_if_the_site_has_gone_too_the_round_is_void_and_the_next_does_without_the_relay():
    federation = Relayed()
    federation.round()
    federation.change_sum(altered)

    def both_vanish(reply):
        federation.drop("relay-0", "gather").silent["site-2"] = ["upload"]
        return reply

    outcome = federation.tamper(2, "confirm", both_vanish).round()
    assert outcome.average is None and "neither site-2 nor its relay" in outcome.failure
    assert list(outcome.excluded) == [] and "expelled" in said_of(outcome)
    federation.lies.clear()
    federation.silent.clear()
    assert federation.is_right(federation.round())


def test_a_site_that_lies_behind_an_honest_relay_is_named_and_the_relay_is_not():
    federation = Relayed().add_to_upload(2, {7: 2**20})
    outcome = federation.round()
    assert "expelled" in outcome.excluded_texts["site-2"]
    assert said_of(outcome) == ""


@pytest.mark.parametrize(
    "change, why",
    [
        (lambda reply: replace(reply, bulk=bytes(len(reply.bulk))), "not the one that it signed"),
        (lambda reply: replace(reply, bulk=reply.bulk[4:]), "bytes, not"),
        (lambda reply: replace(reply, via="site-1"), "does not use"),
    ],
)
def test_the_words_that_no_sketch_covers_must_be_the_signed_ones(change, why):
    federation = Relayed().tamper(2, "relaying", change)
    assert federation.is_right(outcome := federation.round(), without=[2])
    assert why in outcome.excluded_texts["site-2"]


def test_a_tally_goes_direct_since_nothing_checks_it():
    federation = Relayed()
    assert federation.is_right(federation.round(tally=True))
    assert federation.whole_uploads() == federation.names


def test_a_site_keeps_its_update_only_until_its_round_is_over():
    federation = Relayed()
    federation.round()
    assert federation.stores["site-0"].get(CHANGE) is not None
    federation.round(tally=True)
    assert federation.stores["site-0"].get(CHANGE) is None


def test_after_a_dispute_a_site_has_erased_its_update_and_says_so():
    federation = cover_up(Relayed().add_to_upload(2, {7: 2**20}), 2, 0, {7: 2**20})
    assert "misstated the mask" in federation.round().excluded_texts["site-2"]
    assert federation.stores["site-0"].get(CHANGE) is None
    sent = (each for site, each in federation.sent if (site, each.step) == ("site-0", "upload"))
    with pytest.raises(PeerError, match="an upload that has been erased"):
        federation.ask(0, next(sent))


def test_a_relay_cannot_stand_in_a_cohort():
    federation = Relayed().begin()
    with pytest.raises(PeerError, match="put the relay relay-0 in the cohort"):
        federation.ask(0, federation.forge(cohort=(*federation.names, "relay-0")))


def test_a_relay_adds_nothing_up_for_a_stranger():
    federation = Relayed()
    federation.round()
    asked = next(each for _, each in federation.sent if each.step == "gather")
    forged = read(say.Gather, asked).sign(federation.parties["site-0"].key)
    assert Signed.unpack(federation.ask("relay-0", asked).message)
    with pytest.raises(PeerError, match="does not verify"):
        federation.ask("relay-0", Packet("gather", 1, forged.pack()))
