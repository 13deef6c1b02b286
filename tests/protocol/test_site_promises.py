"""What a site never does, whatever the coordinator sends."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from secagg.crypto import shamir
from secagg.crypto.sealing import Gmac
from secagg.errors import PeerError, SiteFault, UpdateError
from secagg.protocol import messages as say
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.policy import Policy
from secagg.protocol.site import contribution
from secagg.protocol.site.contribution import CHANGE, EXTRAS, Assignment, Extras, Update
from secagg.protocol.site.machine import Progress
from secagg.protocol.steps import Step
from secagg.protocol.store import MemoryStore
from secagg.protocol.wire import Signed
from secagg.storage.disk import DiskStore
from tests.simulator import MODEL, Simulator, names, read

STEPS = ["train", "upload", "sketch", "confirm", "unmask", "recover"]


def at(step, rule="norm", **plan):
    """Site 4 is accepted and then vanishes, so that the round has every step."""
    return Simulator(rule=rule, **plan).begin().drop(4, "unmask").run_until(step)


def quorum(federation, confirmations):
    request = say.Quorum.said(federation.ledger.scope, COORDINATOR, confirmations=confirmations)
    return federation.packet("unmask", request)


def confirmations_of(federation, sites, verdict=None):
    return {site: Signed.unpack(federation.ask(site, verdict).message) for site in names(*sites)}


# It never gives two different answers to one step of one round.


@pytest.mark.parametrize("step", STEPS)
def test_an_identical_request_gets_the_identical_reply(step):
    federation = at(step)
    first = federation.ask(0)
    federation.assignments["site-0"] = Assignment(MODEL, lambda: pytest.fail("trained again"))
    assert federation.ask(0) == first


@pytest.mark.parametrize("plan", [{"bits": 16}, {"scheme": "ckks"}], ids=str)
def test_an_upload_with_randomness_of_its_own_is_repeated_too(plan):
    updates = list(np.random.default_rng(0).normal(size=(5, 1000)))
    federation = Simulator(**plan).begin(updates).run_until("upload")
    assert federation.ask(0) == federation.ask(0)


def test_an_update_that_changed_on_disk_is_not_uploaded_under_the_same_masks():
    federation = at("upload")
    federation.ask(0)
    federation.replace_change(0, np.full(100, 0.5))
    with pytest.raises(SiteFault, match="stored update is damaged"):
        federation.ask(0)


@pytest.mark.parametrize("step", ["upload", "sketch"])
def test_an_update_that_a_power_cut_tore_is_neither_uploaded_nor_sketched(step):
    federation = at(step)
    store = federation.stores["site-0"]
    store.put("update/change", bytes(store.get("update/change"))[:-64] + bytes(64))
    with pytest.raises(SiteFault, match="stored update is damaged"):
        federation.ask(0)


@pytest.mark.parametrize("left", ["nothing", "zeros", "other metrics", "an earlier round"])
def test_an_update_is_not_uploaded_with_what_a_power_cut_left_beside_it(left):
    federation = Simulator().begin(metrics=[{"loss": 1.0}] * 5).run_until("upload")
    store = federation.stores["site-0"]
    kept = {key: bytes(store.get(key)) for key in (CHANGE, EXTRAS)}
    if left == "nothing":
        store.erase(EXTRAS)
    elif left == "zeros":
        store.put(EXTRAS, bytes(len(kept[EXTRAS])))
    elif left == "other metrics":
        Extras.load(store, EXTRAS).replace(metrics={"loss": (0.5,)}).save(store, EXTRAS)
    else:
        federation.finish()
        federation.begin(metrics=[{"loss": 1.0}] * 5).run_until("upload")
        for key, value in kept.items():
            store.put(key, value)
    with pytest.raises(SiteFault, match="stored update is damaged"):
        federation.ask(0)


def test_an_update_from_a_training_that_was_never_announced_is_not_sketched():
    federation = Simulator(5, "norm").begin()
    store = federation.stores["site-0"]
    federation.ask(0)
    first = {key: bytes(store.get(key)) for key in (CHANGE, EXTRAS)}
    store.erase("progress")  # as if it had been killed before it stored its answer
    federation.assignments["site-0"] = replace(
        federation.assignments["site-0"], train=lambda: Update({"x": np.full(100, 1.1)}, None, 1)
    )
    federation.run_until("sketch")
    for key, value in first.items():
        store.put(key, value)
    with pytest.raises(SiteFault, match="stored update is damaged"):
        federation.ask(0)


def test_the_tag_that_outlasts_an_update_does_not_confirm_a_guess_of_it(monkeypatch):
    monkeypatch.setattr(contribution, "Gmac", lambda key: Gmac(bytes(32)))
    stores = [at("upload").stores["site-0"] for _ in range(2)]
    assert stores[0].get(CHANGE) == stores[1].get(CHANGE)
    assert len({Progress.load(store, "progress").state.tagged[1] for store in stores}) == 2


def test_the_plain_update_is_erased_with_the_sketch_and_the_answer_can_still_be_repeated():
    federation = at("sketch", judge="sites")
    first = federation.ask(0)
    assert federation.stores["site-0"].get(CHANGE) is None
    assert len(first.bulk)
    assert federation.ask(0) == first


SECOND_REQUESTS = {
    "train": lambda said: {"cohort": said.cohort[:4]},
    "upload": lambda said: {"announcements": dict(list(said.announcements.items())[:4])},
    "sketch": lambda said: {"uploads": dict(list(said.uploads.items())[:4])},
    "confirm": lambda said: {"accepted": names(0, 1, 2)},
    "unmask": lambda said: {"confirmations": dict(reversed(said.confirmations.items()))},
    "recover": lambda said: {"shares": {}},
}


@pytest.mark.parametrize("step", STEPS)
def test_a_second_different_request_is_refused(step):
    federation = at(step)
    federation.ask(0)
    with pytest.raises(PeerError, match=f"second, different {step} request"):
        federation.ask(0, federation.forge(**SECOND_REQUESTS[step](federation.statement())))


def test_training_that_failed_is_not_begun_again_for_another_request():
    federation = at("train")
    working = federation.assignments["site-0"]
    federation.assignments["site-0"] = Assignment(MODEL, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        federation.ask(0)
    federation.assignments["site-0"] = working
    with pytest.raises(PeerError, match="second, different train request"):
        federation.ask(0, federation.forge(cohort=names(0, 1, 2)))


def test_no_reply_leaves_before_it_is_stored():
    federation = at("confirm")
    federation.stores["site-0"].put = lambda key, value: (_ for _ in ()).throw(OSError("disk full"))
    with pytest.raises(OSError, match="disk full"):
        federation.ask(0)


@pytest.mark.parametrize("on_disk", [False, True])
def test_two_verdicts_at_the_same_moment_get_one_confirmation(on_disk, tmp_path):
    federation = at(
        "confirm", store=lambda who: DiskStore(tmp_path / who) if on_disk else MemoryStore()
    )
    verdicts = [
        federation.forge(accepted=names(0, 1, 2)),
        federation.forge(accepted=names(0, 3, 4)),
    ]
    store, together = federation.stores["site-0"], threading.Barrier(2)
    put = store.put
    store.put = lambda key, value: (time.sleep(0.2), put(key, value))

    def ask(verdict):
        together.wait()
        return federation.ask(0, verdict)

    with ThreadPoolExecutor(2) as pool:
        errors = [future.exception() for future in [pool.submit(ask, each) for each in verdicts]]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", "PeerError"]


def test_a_round_cannot_be_replayed():
    federation = Simulator(rule="norm")
    federation.begin().finish()
    earlier = [request for site, request in federation.sent if site == "site-0" and request.round]
    federation.begin().run_until("upload")
    for request in earlier:
        with pytest.raises(PeerError, match="replayed round 1"):
            federation.ask(0, request)
        with pytest.raises(PeerError, match="for round 1, not 2"):
            federation.ask(0, type(request)(request.step, 2, request.message))


def test_confirmations_from_an_earlier_round_unmask_nothing():
    federation = Simulator()
    earlier = federation.begin().run_until("unmask").statement().confirmations
    federation.finish()
    federation.begin().run_until("unmask")
    with pytest.raises(PeerError, match="for round 1, not 2"):
        federation.ask(0, federation.forge(confirmations=earlier))


def test_a_closed_round_stays_closed():
    federation = at("train")
    federation.ask(0)
    close = say.Close.said(federation.ledger.scope, COORDINATOR)
    federation.ask(0, federation.packet("close", close))
    with pytest.raises(PeerError, match="not open"):
        federation.ask(0)


def test_a_new_roster_ends_the_round():
    federation = at("confirm")
    roster = read(say.Roster, next(r for _, r in federation.sent if r.step == "roster"))
    federation.ask(0, federation.packet("roster", roster.replace(version=2)))
    with pytest.raises(PeerError, match="not open"):
        federation.ask(0)


# It never releases a seed or a share before it has verified the quorum.


def test_no_seed_before_the_site_has_confirmed():
    federation = at("confirm")
    with pytest.raises(PeerError, match="unmask before confirm"):
        federation.ask(0, quorum(federation, confirmations_of(federation, [1, 2, 3, 4])))


def test_no_share_before_the_site_has_seen_the_quorum():
    federation = at("unmask")
    shares = {"site-4": federation.replies("upload")["site-4"].shares["site-0"]}
    request = say.Vanished.said(federation.ledger.scope, COORDINATOR, shares=shares)
    with pytest.raises(PeerError, match="recover before unmask"):
        federation.ask(0, federation.packet("recover", request))


@pytest.mark.parametrize(("sites", "colluders", "needed"), [(5, 1, 4), (6, 1, 4), (6, 2, 5)])
def test_no_seed_one_confirmation_short_of_the_quorum(sites, colluders, needed):
    federation = at("confirm", sites=sites, colluders=colluders)
    short = confirmations_of(federation, range(needed - 1))
    with pytest.raises(PeerError, match=f"{needed - 1} of {needed} confirmations"):
        federation.ask(0, quorum(federation, short))
    enough = quorum(federation, confirmations_of(federation, range(needed)))
    assert read(say.Seeds, federation.ask(0, enough)).seeds.keys() == {"site-0"}


def test_two_verdicts_cannot_both_find_a_quorum():
    federation = at("confirm")
    first = confirmations_of(federation, [0, 1, 2], federation.forge(accepted=names(0, 1, 2, 3)))
    second = confirmations_of(federation, [3, 4], federation.forge(accepted=names(1, 2, 3)))
    with pytest.raises(PeerError, match="site-3, who did not confirm this verdict"):
        federation.ask(0, quorum(federation, first | second))


def test_a_confirmation_counts_once_and_cannot_be_forged():
    federation = at("confirm")
    real = confirmations_of(federation, [0, 1, 2])
    said = say.Confirmation.unpack(real["site-0"].body)
    forged = said.replace(sender="site-3").sign(federation.parties[COORDINATOR].key)
    for fourth in (real["site-0"], forged):
        with pytest.raises(PeerError, match="site-3: its signature does not verify"):
            federation.ask(0, quorum(federation, {**real, "site-3": fourth}))


def test_a_colluder_outside_the_cohort_does_not_count():
    federation = Simulator(6).begin().drop(5, "train").run_until("confirm")
    real = confirmations_of(federation, [0, 1, 2])
    outsider = say.Confirmation.unpack(real["site-0"].body).replace(sender="site-5")
    real["site-5"] = outsider.sign(federation.parties["site-5"].key)
    with pytest.raises(PeerError, match="counted site-5"):
        federation.ask(0, quorum(federation, real))


# It releases only self seeds in the accepted set, and pair seeds with exactly one end in it.


def test_a_live_site_said_to_have_vanished_gives_up_no_self_seed():
    federation = at("confirm")
    verdict = federation.forge(accepted=names(1, 2, 3, 4))
    request = quorum(federation, confirmations_of(federation, range(5), verdict))
    released = {site: read(say.Seeds, federation.ask(site, request)).seeds for site in range(5)}
    assert released[0] == {}
    assert all(released[site].keys() == set(names(site, 0)) for site in range(1, 5))
    shares = {"site-0": federation.replies("upload")["site-0"].shares["site-1"]}
    recover = say.Vanished.said(federation.ledger.scope, COORDINATOR, shares=shares)
    with pytest.raises(PeerError, match="shares of site-0, who is not an accepted neighbour"):
        federation.ask(1, federation.packet("recover", recover))


def test_recovering_a_live_accepted_site_gives_only_what_it_revealed_itself():
    federation = Simulator().begin().drop(4, "upload").run_until("unmask")
    revealed = [read(say.Seeds, federation.ask(site)).seeds for site in range(4)][0]  # noqa: RUF015
    entries = []
    for holder in names(1, 2, 3):
        shares = {"site-0": federation.replies("upload")["site-0"].shares[holder]}
        request = say.Vanished.said(federation.ledger.scope, COORDINATOR, shares=shares)
        reply = read(say.Shares, federation.ask(holder, federation.packet("recover", request)))
        entries.append(reply.shares["site-0"])
    by_seed = dict(zip(names(0, 1, 2, 3, 4), zip(*entries, strict=True), strict=True))
    recovered = {
        other: shamir.combine(dict(enumerate(shares)))
        for other, shares in by_seed.items()
        if len(shares[0]) == shamir.SHARE_BYTES
    }
    assert recovered == revealed
    assert recovered.keys() == set(names(0, 4))


def test_one_dealers_shares_cannot_be_passed_off_as_anothers():
    federation = at("recover")
    other = federation.replies("upload")["site-3"].shares["site-0"]
    reply = federation.ask(0, federation.forge(shares={"site-4": other}))
    assert read(say.Shares, reply).shares == {}


# It never confirms a set below the plan's minimum, or one that breaks any member's limits.


@pytest.mark.parametrize("accepted", [names(0, 1, 2), names(0, 0, 1, 2)])
def test_no_confirmation_below_the_plans_minimum(accepted):
    federation = at("confirm", min_sites=4)
    with pytest.raises(PeerError, match="accepted set of 3 sites; the plan needs 4"):
        federation.ask(0, federation.forge(accepted=accepted))


@pytest.mark.parametrize(
    ("policy", "cause"),
    [(Policy(min_sites=4), "needs 4 sites"), (Policy(max_share=0.4), "40% of the weight")],
)
def test_no_confirmation_that_breaks_another_members_limits(policy, cause):
    federation = Simulator()
    federation.change(2, policy=policy)
    federation.begin().run_until("confirm")
    with pytest.raises(PeerError, match=f"accepted site-2, but its policy .*{cause}"):
        federation.ask(0, federation.forge(accepted=names(0, 1, 2)))
    assert federation.ask(0, federation.forge(accepted=names(0, 1, 3)))


def test_no_confirmation_of_a_set_that_one_colluder_would_cut_in_two():
    federation = Simulator(7).begin_enrolment().run_until("pair")
    cut = set(itertools.product(names(0, 1), names(3, 4)))
    for site in federation.names:
        halves = federation.statement(site).halves
        kept = {peer: half for peer, half in halves.items() if (site, peer) not in cut}
        federation.machine().receive(
            site, federation.ask(site, federation.forge(site, halves=kept))
        )
    federation.run_until(None).begin().run_until("confirm")
    with pytest.raises(PeerError, match="shares a secret with 2 sites, and needs 3"):
        federation.ask(2, federation.forge(accepted=names(0, 1, 2, 3, 4)))


# A coordinator that tells sites different things opens nothing.


def test_a_site_refuses_a_model_other_than_the_signed_one():
    federation = at("train")
    with pytest.raises(PeerError, match="model other than the one that it signed"):
        federation.ask(0, federation.forge(model=bytes(32)))


def test_a_site_refuses_a_model_that_does_not_fit_its_description():
    federation = at("train")
    update = Update({"x": np.ones(100)}, {"x": np.ones(1)}, 1)
    federation.assignments["site-0"] = Assignment(MODEL, lambda: update)
    with pytest.raises(PeerError, match="described a model other than"):
        federation.ask(0)


def test_sites_shown_different_models_do_not_upload():
    federation = at("train")
    federation.assignments["site-0"] = Assignment(bytes(32), federation.assignments["site-0"].train)
    replies = [
        federation.ask(0, federation.forge(model=bytes(32))),
        *map(federation.ask, (1, 2, 3)),
    ]
    announcements = dict(
        zip(names(0, 1, 2, 3), (Signed.unpack(r.message) for r in replies), strict=True)
    )
    request = say.Announcements.said(
        federation.ledger.scope, COORDINATOR, announcements=announcements
    )
    for site in (0, 1):
        with pytest.raises(PeerError, match="answers another train request"):
            federation.ask(site, federation.packet("upload", request))


def test_sites_shown_different_scales_share_no_mask_and_no_verdict():
    federation = at("upload", rule="none")
    fewer = dict(list(federation.statement().announcements.items())[:3])
    odd = read(say.Upload, federation.ask(0, federation.forge(announcements=fewer)))
    federation.drop(0, "upload").run_until("confirm")
    assert odd.commitments["site-1"] != federation.replies("upload")["site-1"].commitments["site-0"]
    uploads = {**federation.statement(1).uploads, "site-0": odd.hidden}
    with pytest.raises(PeerError, match="verdict on another model or other scales"):
        federation.ask(0, federation.forge(1, uploads=uploads))


def without(site):
    return lambda mapping: {key: value for key, value in mapping.items() if key != site}


FORGERIES = [
    ("train", "roster", lambda _: bytes(32), "another roster"),
    ("train", "cohort", lambda cohort: cohort[1:], "outside the cohort"),
    ("train", "cohort", lambda cohort: (*cohort, "site-9"), "site-9, who is not enrolled"),
    ("train", "tensors", lambda tensors: tensors * 2, "two tensors have one name"),
    ("train", "tensors", lambda _: (("x", (2**20, 2**20), "float32"),), "more than 4294967296"),
    ("upload", "announcements", without("site-0"), "left this site's announcement out"),
    ("upload", "announcements", lambda a: dict(list(a.items())[:2]), "cohort of 2 sites"),
    (
        "upload",
        "announcements",
        lambda a: {**a, "site-9": a["site-1"]},
        "site-9, who is not enrolled",
    ),
    ("sketch", "nonce", lambda _: bytes(32), "nonce other than"),
    ("sketch", "uploads", without("site-0"), "upload other than this site's own"),
    ("confirm", "uploads", without("site-4"), "uploads other than those sketched"),
    ("confirm", "accepted", lambda accepted: (*accepted, "site-9"), "no upload in this cohort"),
]


@pytest.mark.parametrize(("step", "field", "change", "cause"), FORGERIES)
def test_a_request_that_does_not_fit_the_round_is_refused(step, field, change, cause):
    federation = at(step)
    forged = federation.forge(**{field: change(getattr(federation.statement(), field))})
    with pytest.raises(PeerError, match=cause):
        federation.ask(0, forged)
    assert federation.finish().average.change["x"][0] == 3


def test_a_colluder_cannot_be_slipped_into_the_cohort():
    federation = at("train")
    train = federation.forge(cohort=names(0, 1, 2))
    replies = {site: Signed.unpack(federation.ask(site, train).message) for site in names(0, 1, 2)}
    extra = say.Announcement.unpack(replies["site-0"].body).replace(sender="site-4")
    replies["site-4"] = extra.sign(federation.parties["site-4"].key)
    request = say.Announcements.said(federation.ledger.scope, COORDINATOR, announcements=replies)
    with pytest.raises(PeerError, match="not in the cohort"):
        federation.ask(0, federation.packet("upload", request))


def test_a_site_gives_no_sketch_when_the_plan_has_no_filter():
    federation = at("confirm", rule="none")
    state = federation.ledger.state
    draw = say.Draw.said(
        federation.ledger.scope, COORDINATOR, nonce=state.nonce, uploads=state.uploads
    )
    with pytest.raises(PeerError, match="plan has no filter"):
        federation.ask(0, federation.packet("sketch", draw))
    federation.ask(0)
    with pytest.raises(PeerError, match="sketch after confirm"):
        federation.ask(0, federation.packet("sketch", draw))


def test_a_site_obeys_only_the_coordinator():
    federation = at("confirm")
    genuine = federation.request()
    by_a_peer = federation.statement().sign(federation.parties["site-1"].key)
    with pytest.raises(PeerError, match="signature does not verify"):
        federation.ask(0, type(genuine)(Step.CONFIRM, genuine.round, by_a_peer.pack()))
    with pytest.raises(PeerError, match="step that does not exist"):
        federation.ask(0, type(genuine)("decrypt", genuine.round, genuine.message))


def test_a_sketch_cannot_be_narrowed_to_one_small_tensor():
    updates = [{"body": np.full(5000, 0.5), "head": np.ones(300)}] * 5
    federation = Simulator(rule="norm").begin(updates)
    narrowed = (("body", (5000,), "integer"), ("head", (300,), "float64"))
    with pytest.raises(UpdateError, match="'body' holds floats"):
        federation.ask(0, federation.forge(tensors=narrowed))


def test_sites_given_different_run_configs_do_not_upload():
    federation = at("train")
    federation.assignments["site-0"] = replace(federation.assignments["site-0"], settings=b"1" * 32)
    replies = {site: Signed.unpack(federation.ask(site).message) for site in federation.names}
    request = say.Announcements.said(federation.ledger.scope, COORDINATOR, announcements=replies)
    with pytest.raises(PeerError, match="different run configs"):
        federation.ask(0, federation.packet("upload", request))
