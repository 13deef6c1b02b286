"""Uploads that ride with `train`, seeds that ride with `confirm`, and the rules that guard them."""

from dataclasses import replace

import numpy as np
import pytest

from secagg import InMemoryFederation
from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.derivations import seed_commitment
from secagg.protocol.policy import Policy
from secagg.protocol.scales import Range
from secagg.protocol.schemes.masks.unmasking import seeds_lock
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site.machine import Progress
from secagg.protocol.terms import Terms
from secagg.protocol.wire import Signed
from tests.simulator import SEEDED_SCHEMES, Simulator, name, names, read

LONG = ["train", "upload", "confirm"]
PRIVACY = {"epsilon": 50.0, "delta": 1e-5, "clip": 1.0, "noise": 1.0}

pytestmark = [
    pytest.mark.usefixtures("seeded_scheme"),
    pytest.mark.parametrize("seeded_scheme", SEEDED_SCHEMES, indirect=True),
]


def steady(sites=4, rule="none", begin=None, **plan):
    """A federation that has opened one sum, and so proposes terms for the next."""
    federation = Simulator(sites, rule, **plan)
    assert federation.begin(**begin or {}).finish().average
    federation.sent.clear()
    federation.received.clear()
    return federation


def steps(federation, site=0):
    return [request.step for to, request in federation.sent if to == name(site)]


def flat(*values):
    return [np.full(100, float(value)) for value in values]


def propose(federation, **changes):
    """Have a dishonest coordinator begin the round with other terms."""
    ledger = federation.ledger
    setup = ledger.state.setup
    train = setup.train.replace(proposal=setup.train.proposal.replace(**changes))
    setup = setup.replace(train=train, train_digest=train.digest)
    ledger.change(setup=setup, train=train.sign(ledger.party.key))
    ledger.save()
    return federation


def insist(federation):
    """Let the early uploads stand, whatever the announcements say."""
    for site, request in federation.machine().requests().items():
        federation.machine().receive(site, federation.ask(site, request))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("secagg.protocol.coordinator.cohort.obstacle", lambda terms: None)
        federation.machine().advance()
    assert federation.ledger.terms.is_early
    return federation


@pytest.mark.parametrize(
    ("plan", "trips"),
    [
        ({}, ["train", "confirm"]),
        ({"rule": "norm"}, ["train", "sketch", "confirm"]),
        ({"rule": "norm", "referee": True}, ["train", "sketch", "confirm"]),
        ({"rule": "norm", "judge": "sites"}, ["train", "sketch", "jury", "confirm"]),
        ({"scheme": "ckks"}, ["train", "upload"]),
        ({"rule": "norm", "scheme": "ckks"}, ["train", "upload", "sketch"]),
    ],
)
def test_a_steady_round_takes_few_trips_and_leaves_no_update_behind(plan, trips):
    given = {"weights": [1, 2, 1, 2], "metrics": [{"loss": 2.0}] * 4}
    federation = steady(begin=given | {"updates": flat(2, 3, 4, 3)}, **plan)
    mean = federation.begin(flat(3, 3, 2, 4), **given).finish().average
    assert steps(federation) == trips
    assert mean.change["x"] == pytest.approx(np.full(100, 19 / 6), rel=1e-6)
    assert mean.metrics == {"loss": pytest.approx(2)}
    assert federation.stores["site-0"].get("update/change") is None


@pytest.mark.parametrize(
    "given",
    [
        {"updates": flat(1, 2, 3, 1000)},
        {"updates": flat(1e-4, 2e-4, 3e-4, 4e-4)},
        {"weights": [1, 1, 1, 2]},
        {"metrics": [{"loss": 1.0}] * 4},
    ],
)
def test_other_terms_take_the_long_way_and_the_early_uploads_are_never_unmasked(given):
    federation = steady()
    outcome = federation.begin(**given).finish()
    assert steps(federation) == LONG
    updates = given.get("updates", flat(1, 2, 3, 4))
    expected = np.average(updates, 0, given.get("weights"))
    assert outcome.average.change["x"] == pytest.approx(expected, rel=1e-6)
    early, late = (reply for to, reply in federation.received[:8] if to == "site-0")
    first, second = read(say.Upload, early.riding("upload")), read(say.Upload, late)
    assert first.context != second.context
    assert not set(first.commitments.values()) & set(second.commitments.values())
    released = federation.ledger.reply(say.Seeds, "site-0").seeds["site-0"]
    assert (
        seed_commitment(first.context, "site-0", "site-0", released) != first.commitments["site-0"]
    )


def test_the_mean_is_the_same_on_either_way_and_under_either_scheme():
    rng = np.random.default_rng(0)
    rounds = [list(rng.normal(size=(4, 100))) for _ in range(2)]
    means = []
    for scheme, passengers in (("mask", True), ("mask", False), ("ckks", True)):
        federation = steady(begin={"updates": rounds[0]}, scheme=scheme)
        federation.passengers = passengers
        means.append(federation.begin(rounds[1]).finish().average.change["x"].tobytes())
        assert ("upload" in steps(federation)) == (scheme == "ckks" or not passengers)
    alone = Simulator(4).begin(rounds[1]).finish().average.change["x"].tobytes()
    assert means[0] == means[1] == means[2] != alone


def test_a_site_that_does_not_answer_train_costs_the_others_no_second_upload():
    federation = steady(5).drop(4, "train")
    assert federation.begin().finish().average.change["x"] == pytest.approx(np.full(100, 2.5))
    assert steps(federation) == ["train", "confirm"]


def test_a_site_that_uploads_early_and_vanishes_is_recovered():
    federation = steady(5).drop(4, "confirm")
    assert federation.begin().finish().average.change["x"] == pytest.approx(np.full(100, 3))
    assert steps(federation) == ["train", "confirm", "unmask", "recover"]


def test_drop_means_in_a_later_call_what_it_means_in_the_first():
    federation, updates = InMemoryFederation(5, filter="none"), flat(1, 2, 3, 4, 5)
    federation.aggregate(updates)
    assert federation.aggregate(updates, drop={4: "upload"}).accepted == [0, 1, 2, 3]
    assert federation.aggregate(updates, drop={4: "unmask"}).mean == pytest.approx(flat(3)[0])


def test_a_repeated_train_request_gets_the_same_upload_until_another_replaces_it():
    federation = steady().begin()
    request = federation.request()
    first, again = (federation.ask(0, request) for _ in range(2))
    assert (first.passenger, bytes(first.bulk)) == (again.passenger, bytes(again.bulk))
    assert first.passenger
    federation.run_until("upload").ask(0)
    assert federation.ask(0, request) == first.alone()


def test_under_privacy_a_site_does_not_upload_early_even_if_it_is_invited():
    federation = steady(privacy=PRIVACY).begin()
    assert not federation.statement().invites
    assert not propose(federation, weights=dict.fromkeys(federation.names, 1.0)).ask(0).passenger


def test_a_site_that_limits_repeats_is_not_asked_twice_to_upload_early():
    federation = steady()
    federation.change(3, policy=Policy(max_repeats=0))
    assert "since site-3 did not do so early" in federation.begin().finish().warnings[0]
    assert not federation.begin().statement().invites
    assert not federation.finish().warnings
    assert not federation.begin().statement().invites


def test_an_early_upload_counts_once_as_a_repeats_first():
    federation = steady().begin()
    federation.assignments["site-0"] = replace(federation.assignments["site-0"], model=b"one")
    federation.run_until("upload")
    noted = Progress.load(federation.stores["site-0"], "progress").uploaded
    federation.finish()
    assert noted and Progress.load(federation.stores["site-0"], "progress").uploaded == noted


def test_early_uploads_do_not_stand_if_absent_sites_leave_gaps_in_their_graph(monkeypatch):
    federation = steady(5).drop(4, "train")
    whole = Terms.neighbours

    def with_gaps(terms, site):
        return ("site-4",) if terms.is_early and len(terms.cohort) > 1 else whole(terms, site)

    monkeypatch.setattr(Terms, "neighbours", with_gaps)
    assert federation.begin().finish().average
    assert steps(federation) == LONG


def test_huge_announcements_under_a_huge_scale_are_refused_and_overflow_nothing():
    values = Range(bounds=dict.fromkeys("ab", 2.0**400), room=2.0**31, spare_bits=6)
    assert not values.suits(dict.fromkeys("ab", 2.0**64), 2.0**559)


def test_the_quorum_is_of_all_that_were_asked_or_both_uploads_could_be_opened():
    federation = steady(7).begin()
    for site in (4, 5, 6):
        federation.drop(site, "train")
    with pytest.MonkeyPatch.context() as patch:  # the coordinator's own count
        patch.setattr(Terms, "quorum", 3)
        federation.run_until("upload").run_until("unmask")
        request = federation.request()
    assert len(read(say.Quorum, request).confirmations) == 3  # a quorum of the four that are left
    with pytest.raises(PeerError, match="with 3 of 5 confirmations"):
        federation.ask(0, request)


def test_if_too_few_answer_for_that_quorum_the_round_is_repeated_with_them():
    federation, updates = InMemoryFederation(7, filter="none"), flat(*range(7))
    federation.aggregate(updates)
    result = federation.aggregate(updates, drop=dict.fromkeys((4, 5, 6), "train"))
    assert result.accepted == [0, 1, 2, 3]
    assert result.mean == pytest.approx(flat(1.5)[0])


def test_a_site_goes_one_way_in_a_round():
    federation = steady().begin().run_until("confirm")
    short = federation.request()
    cohort = read(say.Announcements, short.riding("upload"))
    long = federation.packet("upload", cohort.replace(early=None))
    federation.ask(0, short)
    with pytest.raises(PeerError, match="second, different upload request"):
        federation.ask(0, long)
    federation.ask(1, long)
    with pytest.raises(PeerError, match="verdict on another model or other scales"):
        federation.ask(1, short)


def test_a_verdict_binds_the_announcements_that_came_with_it():
    federation = steady(5).begin().run_until("confirm")
    request = federation.request()
    cohort = read(say.Announcements, request.riding("upload"))
    fewer = cohort.replace(announcements=dict(list(cohort.announcements.items())[:4]))
    with pytest.raises(PeerError, match="verdict on another model or other scales"):
        federation.ask(0, replace(request, passenger=federation.packet("upload", fewer).message))
    with pytest.raises(PeerError, match="sent confirm before upload"):
        federation.ask(0, request.alone())
    long = federation.packet("upload", cohort.replace(early=None))
    with pytest.raises(PeerError, match="skipped the upload"):
        federation.ask(0, replace(request, passenger=long.message))


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({}, {"scales": (0,)}),  # which would round it away
        ({}, {"scales": (40,)}),  # which would wrap it
        ({}, {"scales": (20, 20)}),
        ({}, {"weights": dict.fromkeys(names(0, 1, 2, 3), 0.5)}),
        ({}, {"metrics": {"loss": None}, "scales": (20, 20)}),
        ({"metrics": [{"loss": [1.0]}] * 4}, {"metrics": {"loss": None}, "scales": (20, 20)}),
    ],
)
def test_a_site_uploads_early_only_under_terms_that_hold_its_update(given, changes):
    reply = propose(steady().begin(**given), **changes).ask(0)
    assert (reply.passenger, len(reply.bulk)) == (b"", 0)


def test_a_site_that_lacks_a_pair_secret_does_not_upload_early():
    federation = steady().begin()
    store = federation.stores["site-0"]
    Session.load(store, SESSION).disclosing(["site-1"]).save(store, SESSION)
    assert not federation.ask(0).passenger
    assert federation.finish().average


@pytest.mark.parametrize("plan", [{}, {"referee": True}])
def test_tiny_weights_for_the_rest_cannot_single_a_site_out(plan):
    federation = steady(rule="norm", begin={"updates": flat(2, 2, 2, 2)}, **plan)
    weights = dict.fromkeys(names(1, 2, 3), 2.0**-10) | {"site-0": 1.0}
    insist(propose(federation.begin(flat(2, 2, 2, 2)), weights=weights))
    with pytest.raises(PeerError, match="announcements give other weights"):
        federation.ask(0)


def test_a_referee_checks_the_terms_too():
    federation = steady(rule="norm", referee=True)
    weights = dict.fromkeys(names(0, 1, 2, 3), 0.5)
    federation = propose(federation.begin(), weights=weights)
    with pytest.MonkeyPatch.context() as patch:  # as if the sites did not
        patch.setattr("secagg.protocol.session.obstacle", lambda terms: None)
        insist(federation).run_until("judge")
    with pytest.raises(PeerError, match="announcements give other weights"):
        federation.ask("referee")


def test_sites_refuse_scales_that_are_coarser_than_the_headroom_allows():
    """A huge bound at a tiny weight makes any scale look precise."""
    given = {"updates": flat(1, 1, 1, 2**20), "weights": [1, 1, 1, 2.0**-20]}
    federation = insist(propose(steady(begin=given).begin(**given), scales=(12,)))
    with pytest.raises(PeerError, match="need other scales"):
        federation.ask(0)


def test_sites_refuse_scales_under_which_the_sum_could_wrap():
    federation = steady(begin={"updates": flat(1, 1, 1, 1)}).begin(flat(1, 1, 1, 1))
    with pytest.raises(PeerError, match="need other scales"):
        insist(propose(federation, scales=(29,))).ask(0)


def test_a_proposed_scale_must_keep_the_promised_error():
    """Among 100 sites, that allows fewer bits than the headroom would."""
    weights = dict.fromkeys(map(name, range(100)), 1.0)
    values = Range(bounds=weights, room=2.0**31, spare_bits=6)
    finest = values.finest(weights)
    assert [values.suits(weights, finest / 2**bits) for bits in (4, 5)] == [True, False]


def test_sites_refuse_early_uploads_that_leave_out_a_metric_that_all_have():
    federation = steady(begin={"metrics": [{"loss": 1.0}] * 4})
    federation.begin(metrics=[{"loss": 1.0, "recall": 1.0}] * 4)
    with pytest.raises(PeerError, match="other scales or metrics"):
        insist(federation).ask(0)


def test_sites_refuse_a_metric_that_one_of_them_lacks():
    """Its sum would be over fewer sites than the plan's minimum."""
    federation = steady(begin={"metrics": [{"loss": 1.0}] * 4})
    federation.begin(metrics=[{"loss": 1.0, "b": 1.0}] * 3 + [{"b": 1.0}])
    announcements = {s: Signed.unpack(federation.ask(s).message) for s in federation.names}
    cohort = federation.ledger.say(say.Announcements, announcements=announcements, early=True)
    with pytest.raises(PeerError, match="other scales or metrics"):
        federation.ask(0, federation.packet("upload", cohort))
    with pytest.raises(PeerError, match="this site made none"):
        federation.ask(3, federation.packet("upload", cohort))


def test_under_privacy_only_the_plans_own_scales_are_taken():
    federation = steady(privacy=PRIVACY).begin()
    (scale,) = federation.statement().proposal.scales
    terms = propose(federation, scales=(scale - 1,)).run_until("upload").ledger.terms
    assert terms.scale(terms.tensors[0]) == 2.0**scale


def test_counts_are_added_with_no_weights_and_only_if_every_site_has_them():
    metrics = [{"»hits": [1.0, site], "»rows": 10.0} for site in range(4)]
    del metrics[3]["»rows"]
    mean = Simulator(4).begin(weights=[3, 50, 700, 9000], metrics=metrics).finish().average
    assert mean.metrics == {"»hits": [4, 6]}


def test_counts_that_ride_are_known_as_a_repeat_of_the_same_tally():
    federation = Simulator(4)
    federation.change(0, policy=Policy(max_repeats=0))

    def round_on(model, **given):
        federation.begin(**given)
        federation.assignments["site-0"] = replace(federation.assignments["site-0"], model=model)
        return federation.finish()

    assert not round_on(b"one", updates=[np.array([3.0, 4.0])] * 4, tally=True).excluded
    outcome = round_on(b"another", metrics=[{"»x": [3.0, 4.0]}] * 4)
    assert "the same tally before" in outcome.excluded["site-0"]


def test_locked_seeds_open_only_for_a_quorum_on_one_verdict():
    federation = Simulator(5).begin().run_until("confirm")
    verdict, ledger = federation.statement(), federation.ledger
    other = federation.packet("confirm", verdict.replace(accepted=names(0, 1, 2, 3)))
    replies = {name(s): federation.ask(s, other if s == 3 else None) for s in range(5)}
    locked = {site: say.Locked.unpack(reply.passenger) for site, reply in replies.items()}
    lock = seeds_lock(ledger.terms, ledger.transcript)
    assert not lock.open({site: locked[site] for site in names(0, 1, 2, 3)})
    opened = lock.open(locked)
    assert opened.keys() == set(names(0, 1, 2, 4))
    assert say.Seeds.unpack(Signed.unpack(opened["site-0"]).body).seeds.keys() == {"site-0"}


def test_a_juror_locks_no_sum_of_sketches_under_a_verdict_on_another_case():
    federation = Simulator(5, "norm", judge="sites").begin().run_until("confirm")
    store = federation.stores["site-0"]
    progress = Progress.load(store, "progress")
    seat = progress.seat.replace(case=progress.seat.case.replace(context=bytes(32)))
    progress.replace(seat=seat).save(store, "progress")
    locked = {site: say.Locked.unpack(federation.ask(site).passenger) for site in federation.names}
    opened = seeds_lock(federation.ledger.terms, federation.ledger.transcript).open(locked)
    totals = [say.Seeds.unpack(Signed.unpack(each).body).total for each in opened.values()]
    assert [bool(each) for each in totals] == [False, True, True, True, True]


def garble_lock(reply):
    locked = say.Locked.unpack(reply.passenger)
    return replace(reply, passenger=locked.replace(answer=bytes(len(locked.answer))).pack())


def test_a_lock_that_does_not_open_costs_a_trip_and_no_more():
    federation = steady().tamper(3, "confirm", garble_lock)
    assert len(federation.begin().finish().weights) == 4
    assert steps(federation) == ["train", "confirm", "unmask"]


@pytest.mark.parametrize(
    ("step", "change", "why"),
    [
        ("train", lambda reply: replace(reply, bulk=bytes(len(reply.bulk))), "not the one that"),
        ("confirm", lambda reply: replace(reply, passenger=bytes(2**18)), "above the limit"),
        ("sketch", lambda reply: replace(reply, passenger=b"?"), "nobody asked for"),
    ],
)
def test_a_bad_passenger_is_its_senders_fault(step, change, why):
    outcome = steady(5, "norm").tamper(2, step, change).begin().finish()
    assert outcome.average
    assert why in f"{outcome.excluded}{outcome.warnings}"


def test_a_power_cut_after_an_early_upload_costs_the_site_only_that_round():
    federation = steady(5, "norm").begin()

    def tear(reply):
        federation.stores["site-2"].put("update/change", bytes(800))
        return reply

    outcome = federation.tamper(2, "train", tear).finish()
    assert "stored update is damaged" in outcome.excluded["site-2"]
    assert outcome.average.change["x"][0] == 3
    federation.lies.clear()
    assert federation.begin().finish().excluded == {}


def test_a_site_that_lies_in_an_early_upload_is_named():
    federation = steady(5, "norm", scheme="mask").begin()

    def sketch_another(reply):
        federation.replace_change(2, np.full(100, 2.5))
        return reply

    outcome = federation.tamper(2, "train", sketch_another).finish()
    assert steps(federation)[:5] == ["train", "sketch", "confirm", "unmask", "blame"]
    assert outcome.average is None
    assert list(federation.ledger.state.liars) == ["site-2"]


def test_beside_a_site_on_the_first_release_nothing_is_proposed_and_the_round_says_so():
    federation = Simulator(4)
    for step in ("hello", "roster", "pair", *LONG, "unmask"):
        federation.tamper(3, step, lambda reply: replace(reply.alone(), protocol=1))
    federation.begin().finish()
    assert federation.begin().statement().proposal is None
    assert "site-3 runs an earlier release" in federation.finish().warnings[0]
    federation.lies.clear()
    assert not federation.begin().finish().warnings
    assert federation.begin().statement().invites
