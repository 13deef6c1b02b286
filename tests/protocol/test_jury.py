"""A jury gives the verdict and the mean that the coordinator would, whoever drops out."""

import itertools

import numpy as np
import pytest

from secagg import InMemoryFederation
from secagg.enrolment.planning import TOKEN_LIFETIME, party_token
from secagg.errors import ConfigError, PeerError, RoundAborted, SiteFault
from secagg.protocol import messages as say
from secagg.protocol.coordinator.round import Round
from secagg.protocol.judges.jury.juror import SHARES
from secagg.protocol.judges.jury.trial import seated
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.policy import Policy
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.site.replies import _DEALT
from secagg.tensors import sketch
from tests.engines.test_real_models import SITES, model_and_updates
from tests.simulator import MODEL, SEEDED_SCHEMES, Simulator, names

pytestmark = [
    pytest.mark.usefixtures("seeded_scheme"),
    pytest.mark.parametrize("seeded_scheme", SEEDED_SCHEMES, indirect=True),
]


def updates_of(sites, size=200, seed=0):
    rng = np.random.default_rng(seed)
    return list(rng.normal(size=size) + rng.normal(size=(sites, size)))


def jury_of(sites=5, rule="norm", **plan):
    return Simulator(sites, rule, judge="sites", **plan)


def jurors(federation):
    return tuple(federation.replies("jury"))


def assert_same_outcome(blind, sighted):
    assert (blind.failure, blind.weights) == (sighted.failure, sighted.weights)
    assert blind.excluded.keys() == sighted.excluded.keys()
    for key, mean in sighted.average.change.items():
        assert np.array_equal(blind.average.change[key], mean)


@pytest.fixture
def one_map(monkeypatch):
    monkeypatch.setattr("secagg.protocol.derivations.sketch_seed", lambda *_: bytes(32))


@pytest.mark.parametrize(
    ("sites", "size", "rule"),
    [(3, 30, "norm"), (4, 30, "auto"), (5, 3000, "multi-krum"), (7, 70_000, "auto")],
)
def test_a_jury_judges_as_the_coordinator_would(one_map, monkeypatch, sites, size, rule):
    monkeypatch.setattr("secagg.protocol.plan._MOST_JURORS", 6)
    pair = [Simulator(sites, rule, judge=judge) for judge in ("sites", "coordinator")]
    for round_ in range(2):  # the second has a trend and a memory
        updates, weights = updates_of(sites, size, round_), range(10, 10 + sites)
        updates[-1] = updates[-1] * (-10 if sites > 3 else 1)
        blind, sighted = (each.begin(updates, weights).finish() for each in pair)
        assert_same_outcome(blind, sighted)
        assert (blind.excluded, blind.scores) == (sighted.excluded, sighted.scores)
        assert (f"site-{sites - 1}" in blind.excluded) == (sites > 3)
    assert blind.scores["site-0"]["trend_cosine"]
    assert len(pair[0].ledger.answered("jury")) == min(sites, 6)


def test_statistics_and_single_tensors_are_judged_too(one_map):
    model, updates = model_and_updates()
    mean = next(key for key in model if key.endswith("running_mean"))
    updates[5][mean] = updates[5][mean] * -30
    blind, sighted = (
        Simulator(SITES, "auto", judge=judge).begin(updates, model=model).finish()
        for judge in ("sites", "coordinator")
    )
    assert_same_outcome(blind, sighted)
    assert blind.excluded == sighted.excluded
    assert "statistics" in blind.excluded["site-5"]


def test_the_coordinator_is_sent_no_sketch():
    federation = jury_of().begin(updates_of(5))
    federation.finish()
    ledger = federation.ledger
    words = np.rint(updates_of(5)[0] * ledger.terms.factor("site-0")).astype(np.int32)
    own = sketch.to_bytes(ledger.terms.sketch_of(ledger.sketch_seed, words)[:1])
    seen = b"".join(reply.message + bytes(reply.bulk) for _, reply in federation.received)
    assert any(own) and own not in seen
    steps = [request.step for _, request in federation.sent if request.round]
    assert " ".join(k for k, _ in itertools.groupby(steps)) == "train upload sketch jury confirm"


@pytest.mark.parametrize("step", ["train", "upload", "sketch", "jury", "confirm", "unmask"])
def test_one_dropout_at_any_step_costs_no_round(step):
    blind, sighted = (
        InMemoryFederation(5, filter="norm", judge=judge).aggregate(
            updates_of(5, 3000), drop={1: step}
        )
        for judge in ("sites", "coordinator")
    )
    assert blind.accepted == sighted.accepted
    assert np.array_equal(blind.mean, sighted.mean)


def test_too_many_dropouts_at_the_jury_end_the_round_as_short_handed():
    outcome = jury_of().drop(0, "jury").drop(1, "jury").begin(updates_of(5)).finish()
    assert "3 of 5 jurors answered" in outcome.failure
    assert (outcome.short_handed, outcome.remedy) == (True, None)


def test_a_repeated_request_gets_the_same_answer_and_shares_last_only_the_round():
    federation = jury_of().begin(updates_of(5))
    for step in ("sketch", "jury", "unmask"):
        first, again = federation.run_until(step).ask(0), federation.ask(0)
        assert (first.message, first.bulk) == (again.message, again.bulk)
    assert federation.finish().failure is None
    assert federation.stores["site-0"].get(SHARES)
    federation.begin(updates_of(5)).run_until("upload")
    assert federation.stores["site-0"].get(SHARES) is None


@pytest.mark.parametrize("left", [None, b"torn"])
def test_a_dealer_does_not_repeat_shares_that_a_power_cut_has_spoilt_and_still_serves(left):
    federation = jury_of().begin(updates_of(5)).run_until("sketch")
    request, store = federation.request(0), federation.stores["site-0"]
    federation.run_until("jury")
    store.put(_DEALT, left) if left else store.erase(_DEALT)
    with pytest.raises(SiteFault, match="shares of its sketch are damaged"):
        federation.ask(0, request)
    outcome = federation.finish()
    assert (len(outcome.weights), outcome.warnings) == (5, ())
    with pytest.raises(PeerError, match="shares that have been erased"):
        federation.ask(0, request)


@pytest.mark.parametrize("is_lost", [True, False], ids=["lost", "torn"])
def test_a_juror_whose_shares_a_power_cut_has_spoilt_is_no_liar(is_lost):
    federation = jury_of(6).begin(updates_of(6)).run_until("confirm")
    store = federation.stores["site-0"]
    store.erase(SHARES) if is_lost else store.put(SHARES, bytes(len(store.get(SHARES))))
    assert len(federation.finish().weights) == 6
    assert not federation.ledger.state.liars
    assert not federation.ledger.state.reputation.penalties


def test_sites_that_are_rejected_or_in_quarantine_stay_jurors():
    federation, updates = jury_of(), updates_of(5)
    updates[4] = updates[4] * 1e4  # which is left out before it uploads
    causes = []
    for _ in range(4):
        federation.received.clear()
        causes.append(federation.drop(0, "jury").begin(updates).finish().excluded["site-4"].cause)
        assert federation.ledger.state.failure is None
        assert federation.ledger.state.jury.panel == names(1, 2, 3, 4)
        assert federation.replies("unmask")["site-4"].total
    assert causes == [Cause.REJECTED] * 3 + [Cause.QUARANTINED]
    assert len(federation.ledger.terms.cohort) == 4


def test_a_reserve_whose_token_runs_out_while_the_others_train_is_not_seated():
    federation, updates = jury_of(), updates_of(5)
    own = federation.parties["site-4"]
    issued = federation.now - TOKEN_LIFETIME + 3600
    token = party_token(federation.plan, "site-4", federation.roots["site-4"], own.key, issued)
    federation.change(4, token=token)
    federation.begin([*updates[:4], updates[4] * 1e4]).run_until("upload").now += 7200
    assert federation.finish().failure is None
    assert jurors(federation) == names(0, 1, 2, 3)


def test_among_ten_sites_the_jury_costs_a_model_of_two_million_under_a_tenth_of_a_byte_each():
    sent = InMemoryFederation(10, filter="norm").aggregate(updates_of(10, 3000)).upload_bytes
    assert 100_000 < sent - 4 * 3000 < 200_000


def test_sites_that_were_not_asked_to_train_fill_a_small_jury():
    federation = jury_of(8).begin(updates_of(8))
    tensors = federation.ledger.state.setup.train.tensors
    Round.begin(*federation.coordinator, names(2, 4, 6), tensors, MODEL)
    outcome = federation.drop(0, "unmask").finish()
    assert (tuple(outcome.weights), outcome.excluded) == (names(2, 4, 6), {})
    assert set(jurors(federation)) == set(names(0, 1, 2, 4, 6))


def test_an_organisation_has_one_seat():
    homes = dict.fromkeys(names(0, 1, 2, 3), "chain")
    federation = jury_of(7, organisations=homes).begin(updates_of(7))
    assert len(federation.finish().weights) == 7
    assert len(jurors(federation)) == 4
    chosen = {seated(federation.plan, bytes([n]), federation.names)[0] for n in range(40)}
    assert chosen == homes.keys()
    with pytest.raises(ConfigError, match=r"sites of 3 organisations .* there are 2"):
        jury_of(5, organisations=homes)


def test_a_jury_that_cannot_be_seated_stalls_before_any_sketch_leaves():
    federation = jury_of(5, colluders=2).drop(0, "train").begin(updates_of(5))
    assert "bring more organisations" in federation.finish().remedy
    assert not federation.replies("sketch")


def test_a_tally_has_no_jury():
    federation = jury_of().begin(updates_of(5), tally=True)
    assert federation.finish().failure is None
    assert not jurors(federation)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"sites": 4, "colluders": 2}, "needs sites of 5 organisations"),
        ({"sites": 2, "colluders": 0}, "needs sites of 3 organisations"),
        ({"referee": True}, "a referee is the judge"),
        ({"scheme": "ckks"}, "a referee is the judge"),
        ({"judge": "jury"}, 'must be "sites" or "coordinator"'),
    ],
)
def test_a_jury_that_cannot_be_had_is_an_error(arguments, error):
    with pytest.raises(ConfigError, match=error):
        InMemoryFederation(**{"judge": "sites", **arguments})


@pytest.mark.parametrize(("judge", "joins"), [("sites", True), (COORDINATOR, False)])
def test_a_policy_can_refuse_the_coordinator_as_judge(judge, joins):
    federation = Simulator(5, "norm", judge=judge)
    federation.change(0, policy=Policy(judges=["sites", "referee"]))
    assert ("site-0" in federation.enrol().ready) == joins


def test_a_round_that_is_void_for_its_verdict_is_no_stall():
    updates = updates_of(3, 3000)
    with pytest.raises(RoundAborted, match="2 were accepted") as error:
        InMemoryFederation(3, filter="norm", judge="sites").aggregate(
            [*updates[:2], updates[2] * 9]
        )
    assert "To go on" not in str(error.value)


def test_the_largest_answer_of_a_juror_is_within_its_bound():
    sites, groups = 1024, say.MAX_GROUPS
    products = groups * sites * (sites + 3) // 2 * 16
    assert products + sites * 600 < say.Products.max_bytes(sites)


def test_a_site_that_the_engine_has_left_out_is_not_called_as_a_reserve():
    federation = Simulator(5, "norm", judge="sites").begin()
    federation.finish()
    tensors, far = federation.ledger.state.setup.train.tensors, Reason("too far", Cause.ABSENT)
    for absent, reserves in (({}, ("site-4",)), ({"site-4": far}, ())):
        Round.begin(*federation.coordinator, federation.names[:4], tensors, MODEL, absent=absent)
        assert federation.finish().average
        assert federation.ledger.state.jury.reserves == reserves
