"""What multi-key CKKS promises beyond the cases that it shares with masks."""

import numpy as np
import pytest

from secagg import InMemoryFederation
from secagg.crypto import multi_key
from secagg.crypto.masks import Mask
from secagg.errors import PeerError, SiteFault
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.site import contribution
from secagg.protocol.site.machine import Progress
from tests.simulator import Simulator, names

SIZE = 3000


@pytest.mark.parametrize("judge", [{"judge": "sites"}, {"judge": "coordinator"}, {"referee": True}])
def test_every_judge_gives_the_verdict_and_the_very_mean_of_masks(judge):
    updates = np.random.default_rng(0).normal(size=(6, SIZE))
    updates[3] *= -10
    masked, encrypted = (
        InMemoryFederation(6, scheme, **judge).aggregate(updates, drop={1: "unmask"})
        for scheme in ("mask", "mk-ckks")
    )
    assert encrypted.accepted == masked.accepted == [0, 1, 2, 4, 5]
    assert encrypted.mean.tobytes() == masked.mean.tobytes()


def test_the_coordinator_a_colluder_and_the_referee_together_open_no_single_upload():
    federation = Simulator(4, "norm", scheme="mk-ckks", referee=True)
    updates = [np.full(SIZE, value) for value in (1.0, 1.0, -10.0, 1.0)]
    federation.begin(updates).run_until("confirm")
    uploads = {site: bytes(r.bulk) for site, r in federation.received if r.step == "upload"}
    assert list(federation.finish().excluded) == ["site-2"]
    terms, states = federation.ledger.terms, {}
    for site in federation.names:
        progress = Progress.load(federation.stores[site], "progress")
        states[site] = progress.state.self_seed

    def seed(site, other):
        if site == other:
            return states[site]
        secret = federation.session(site).links[other].secret
        return derivations.pair_seed(secret, terms.upload_context)

    # All that the three have stored or been sent. The colluder, site-3, can derive its pair seeds.
    held = [
        bytes(v) for p in ("coordinator", "referee") for v in federation.stores[p]._values.values()
    ]
    held += [reply.message + reply.passenger for _, reply in federation.received]
    held += [seed("site-3", other) for other in federation.names]

    def opened(sites, only_known=True):
        seeds = [(site, other, seed(site, other)) for site in sites for other in federation.names]
        known = [each for each in seeds if not only_known or any(each[2] in it for it in held)]
        key = multi_key.key_of(Mask(own, other < site) for site, other, own in known)
        public = derivations.ring_seed(terms.upload_context)
        total = multi_key.add_up([uploads[s] for s in sites], terms.size)
        return multi_key.open_sum(key, public, total)[:SIZE]

    assert len(set(opened(names(0, 1)))) == 1  # the two honest sites' sum, as under masks
    for site in names(0, 1, 2):
        assert len(set(opened([site], only_known=False))) == 1
        assert abs(opened([site]).std() / (2**32 / 12**0.5) - 1) < 0.05


def test_a_site_makes_no_claims_about_the_seeds_of_its_key():
    federation = Simulator(rule="norm", scheme="mk-ckks").begin().run_until("unmask")
    federation.ask(0)
    blame = say.Blame.said(federation.ledger.scope, "coordinator", coordinate=None)
    with pytest.raises(PeerError, match="does not have"):
        federation.ask(0, federation.packet("blame", blame))


def test_a_juror_reveals_no_number_of_the_sketches():
    federation = Simulator(rule="norm", scheme="mk-ckks", judge="sites").begin().run_until("unmask")
    federation.ask(0)
    request = say.CoordinateRequest.said(federation.ledger.scope, "coordinator", coordinate=0)
    with pytest.raises(PeerError, match="no blame to lay"):
        federation.ask(0, federation.packet("reveal", request))


def test_a_repeated_request_gets_the_stored_bytes_or_none():
    federation = Simulator(scheme="mk-ckks").begin().run_until("upload")
    first = bytes(federation.ask(0).bulk)
    assert bytes(federation.ask(0).bulk) == first
    federation.stores["site-0"].put(contribution.UPLOAD, bytes(len(first)))
    with pytest.raises(SiteFault, match="damaged"):
        federation.ask(0)
