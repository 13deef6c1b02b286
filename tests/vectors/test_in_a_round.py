"""The machines put the released derivations to their released uses.

Keys and signatures differ in every run, so these tests follow a live round with the reference
code. They read messages and stored records as plain MessagePack, as another implementation would.
"""

import msgpack
import numpy as np
import pytest

from secagg.crypto.masks import Mask, Masker
from secagg.crypto.sealing import SealingKey, decrypt
from secagg.tensors import sketch
from tests.simulator import Simulator
from tests.vectors.reference import DERIVATIONS, released

ONE, OTHER = "site-0", "site-1"


def fields(packed):
    return msgpack.unpackb(packed)[1]


def flat(by_site):
    return [part for item in sorted(by_site.items()) for part in item]


class Observer:
    """Sees every message of a round, and every party's store."""

    def __init__(self, simulator):
        self.simulator = simulator
        self.asked = {(packet.step, site): packet for site, packet in simulator.sent}
        self.answered = {(packet.step, site): packet for site, packet in simulator.received}

    def request(self, step, site=ONE):
        return fields(fields(self.asked[step, site].message)["body"])

    def reply(self, step, site=ONE):
        return fields(fields(self.answered[step, site].message)["body"])

    def stored(self, party, key):
        return fields(self.simulator.stores[party].get(key))

    def digest(self, packet):
        return released("statement", fields(packet.message)["body"])

    @property
    def context(self):
        said = {site: self.digest(self.answered["train", site]) for site in self.simulator.names}
        key = self.answered.get(("key", "referee"))
        plan, train = self.request("hello")["plan"], self.digest(self.asked["train", ONE])
        return released("context", plan, train, self.digest(key) if key else b"", *flat(said))

    @property
    def pair_keys(self):
        keys = {
            site: self.simulator.parties[site].key.public.raw
            + self.reply("hello", site)["sealing_key"]
            for site in (ONE, OTHER)
        }
        return released("pair keys", self.request("hello")["run"], *flat(keys))

    def half(self, site, name="half key"):
        return released(name, self.pair_keys, secret=self.stored(site, "session")["half_seed"])

    def pair_secret(self, name):
        halves = self.half(ONE, name) + self.half(OTHER, name)
        return released("pair secret", self.pair_keys, secret=halves)

    @property
    def pair_seed(self):
        return released("pair seed", self.context, secret=self.pair_secret("half key"))

    @property
    def sketch_seed(self):
        draw = self.request("sketch")
        return released("sketch seed", self.context, draw["nonce"], *flat(draw["uploads"]))

    def unsealed(self, party, sealed, info):
        return SealingKey(self.stored(party, "session")["sealing_key"]).unseal(sealed, info)

    def for_the_referee(self, name, step, field, site=ONE):
        what = DERIVATIONS[name]["inputs"]["what"]
        info = released(name, what, self.context, site)
        return self.unsealed("referee", self.reply(step, site)[field], info)


@pytest.fixture(scope="module")
def masked():
    """With a referee, and a liar so that the round goes on to blame."""
    simulator = Simulator(4, "auto", referee=True).begin([np.ones(100)] * 4)
    simulator.add_to_upload(3, {0: 5}).finish()
    return Observer(simulator)


@pytest.fixture(scope="module")
def encrypted():
    simulator = Simulator(3, "auto", scheme="ckks").begin([np.ones(100, np.float32)] * 3)
    simulator.finish()
    return Observer(simulator)


def test_the_greeting_and_its_challenge(masked):
    hello, directory = masked.request("hello"), masked.stored("coordinator", "run/directory")
    assert hello["challenge"] == released("challenge", ONE, secret=directory["challenge"])
    greeting = released("greeting", hello["token"], hello["revocations"])
    assert directory["sites"][ONE]["greeting"] == greeting


def test_the_halves_of_a_pair_secret(masked):
    dealt, keys = fields(masked.reply("roster")["halves"][OTHER]["body"]), masked.pair_keys
    plain = masked.unsealed(OTHER, dealt["sealed"], released("half", keys, ONE, OTHER))
    assert plain == masked.half(ONE) + masked.half(ONE, "second half")
    assert dealt["commitment"] == released("half commitment", keys, ONE, masked.half(ONE))


def test_an_upload_with_its_commitments_and_shares(masked):
    upload, context = masked.reply("upload"), masked.context
    bulk = bytes(masked.answered["upload", ONE].bulk)
    assert upload["hidden"] == released("bulk", context, ONE, tail=bulk)
    commitment = released("seed commitment", context, ONE, OTHER, masked.pair_seed)
    assert upload["commitments"][OTHER] == commitment
    key = released("shares key", context, ONE, OTHER, secret=masked.pair_secret("second half"))
    plain = decrypt(key, upload["shares"][OTHER]["sealed"])
    shares = [plain[at : at + 33] for at in range(0, len(plain), 33)]
    hashes = [released("share", context, ONE, OTHER, tail=share) for share in shares]
    assert upload["shares"][OTHER]["digest"] == released("shares", b"".join(hashes))


def test_the_nonce_and_the_transcript(masked):
    train, nonce = masked.request("train"), masked.request("sketch")["nonce"]
    assert train["commitment"] == released("nonce commitment", train["run"], train["round"], nonce)
    verdict = masked.digest(masked.asked["confirm", ONE])
    assert masked.reply("confirm")["transcript"] == released("transcript", masked.context, verdict)


def test_the_sketches_for_the_referee_and_their_sum(masked):
    verdict = masked.request("confirm")
    total = sum(
        np.frombuffer(
            masked.for_the_referee("sketch for the referee", "sketch", "sketch", site), "<i8"
        )
        for site in verdict["accepted"]
    )
    assert verdict["sketch_sum"] == released("sketch sum", masked.context, total.tobytes())


def test_a_claim_is_a_masks_sketch_with_a_salt(masked):
    mask = np.zeros(100, "<i4")
    Masker([Mask(masked.pair_seed)]).apply(mask)
    claim = sketch.sketch(masked.sketch_seed, [mask]).astype("<i4").tobytes()
    claim += released("claim salt", secret=masked.pair_seed)
    assert masked.for_the_referee("claims for the referee", "blame", "claims").startswith(claim)
    said = masked.reply("blame")
    assert said["hashes"][OTHER] == released("claim", said["transcript"], claim)


def test_the_checksums_for_the_referee(encrypted):
    assert len(encrypted.for_the_referee("checksums for the referee", "upload", "checksums")) == 8


def test_the_place_of_the_trend(encrypted):
    key = encrypted.stored("coordinator", "run/state")["reputation"]["trend"]
    assert key == f"run/trend/{DERIVATIONS['trend']['output'].hex()}/a"
