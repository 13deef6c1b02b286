"""A second ArrayRecord is summed, hidden and judged like the first."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from secagg import RoundAborted, Ruling, SecAggError, SecureMod, SecureStrategy, provision
from secagg.engines.local_grid import LocalGrid
from secagg.errors import PeerError
from secagg.protocol.reasons import Cause
from secagg.transports.flower import records
from tests.simulator import Simulator

SITES, SIZE = 5, 3000
SCALES = {"arrays": 1e-3, "control": 1e3}


def record(values, name="w"):
    return ArrayRecord({name: Array(np.asarray(values))})


def change(site, key):
    return SCALES[key] * np.random.default_rng([site, len(key)]).normal(size=SIZE)


def mean_of(sites, key):
    return np.average([change(site, key) for site in sites], 0, [10 + site for site in sites])


class Both(FedAvg):
    """Sends a second record, and keeps its mean."""

    def __init__(self, keys=("control",)):
        super().__init__(fraction_evaluate=0)
        self.more = {key: record(np.zeros(SIZE)) for key in keys}

    def configure_train(self, server_round, arrays, config, grid):
        content = RecordDict({**self.more, "arrays": arrays})
        return [Message(content, node, "train") for node in grid.get_node_ids()]

    def aggregate_train(self, server_round, replies):
        if not (means := [reply.content for reply in replies if reply.has_content()]):
            return None, None
        self.more = {key: means[0][key] for key in self.more}
        return means[0]["arrays"], None


def run(fed, change=change, strategy=None, outer=(), name="w"):
    """Return each record's mean after one round."""
    app, strategy = ClientApp(mods=[*outer, SecureMod(fed)]), strategy or Both()

    @app.train()
    def train(message, context):
        site = context.node_config["partition-id"]
        reply = RecordDict({key: record(change(site, key), name) for key in SCALES})
        reply["metrics"] = MetricRecord({"num-examples": 10 + site})
        return Message(reply, reply_to=message)

    secure = SecureStrategy(strategy, fed, mean_only=True)
    result = secure.start(LocalGrid(app, SITES), record(np.zeros(SIZE), name), num_rounds=1)
    return {
        key: each["w"].numpy() for key, each in {"arrays": result.arrays, **strategy.more}.items()
    }


def assert_means(found, sites):
    for key, scale in SCALES.items():
        np.testing.assert_allclose(found[key], mean_of(sites, key), rtol=0, atol=1e-5 * scale)


@pytest.mark.parametrize(
    "settings", [{"filter": "none"}, {}, {"referee": True}, {"scheme": "ckks"}]
)
def test_each_record_has_its_own_precise_mean_and_none_leaves_in_the_clear(tmp_path, settings):
    left = set()

    def watch(message, context, call_next):
        left.update((reply := call_next(message, context)).content)
        return reply

    assert_means(run(provision(tmp_path, SITES, **settings), outer=[watch]), range(SITES))
    assert left == {records.HEADER, records.PAYLOAD}


@pytest.mark.parametrize("poisoned", SCALES)
def test_poison_hides_neither_in_the_second_record_nor_behind_it(tmp_path, caplog, poisoned):
    def scaled(site, key):
        return change(site, key) * (20 if (site, key) == (4, poisoned) else 1)

    assert_means(run(provision(tmp_path, SITES), scaled), range(4))
    assert f"excluded site-4: in {poisoned!r}: update" in caplog.text


def test_a_record_that_honest_sites_leave_alone_cannot_be_poisoned(tmp_path):
    found = run(
        provision(tmp_path, SITES),
        lambda site, key: change(site, key) * (key == "arrays" or site == 4),
    )
    assert found["arrays"].any()
    assert not found["control"].any()


def test_a_record_that_the_strategy_did_not_send_is_named(tmp_path):
    with pytest.raises(RoundAborted, match=r"'control'.*must send each that is summed"):
        run(provision(tmp_path, SITES), strategy=Both(keys=()))


def test_too_many_records_are_refused(tmp_path):
    with pytest.raises(SecAggError, match="more than 3 ArrayRecords"):
        run(provision(tmp_path, SITES), strategy=Both(keys="abc"))


def test_a_plan_that_was_signed_for_one_sketch_takes_one_record(tmp_path, monkeypatch):
    monkeypatch.setattr("secagg.protocol.plan.Plan.grouped", False)
    with pytest.raises(SecAggError, match="provision a new folder"):
        run(provision(tmp_path, SITES))


def test_a_site_refuses_a_tensor_that_is_named_as_a_record(tmp_path, caplog):
    def rename(message, context, call_next):
        if "arrays" in message.content:
            message.content["arrays"] = record(np.zeros(SIZE), "small»w")
            del message.content["control"]
        return call_next(message, context)

    with pytest.raises(RoundAborted, match="which is reserved"):
        run(provision(tmp_path, SITES), outer=[rename])


@pytest.mark.parametrize(("value", "what"), [(1, "a model other than"), (0, "")])
def test_a_second_record_changed_or_moved_on_the_way_is_refused(tmp_path, caplog, value, what):
    def alter(message, context, call_next):
        if "control" in message.content and context.node_config["partition-id"] == 0:
            del message.content["control"]
            message.content["control"] = record(np.full(SIZE, float(value)))
        return call_next(message, context)

    run(provision(tmp_path, SITES), outer=[alter])
    assert f"excluded site-0: refused: coordinator sent {what}" in caplog.text


def test_a_pattern_for_statistics_holds_in_every_record(tmp_path, caplog):
    def poisoned(site, key):
        return change(site, key) * (1000 if site == 0 else 1)

    run(provision(tmp_path, SITES, filter={"statistics": ["w"]}), poisoned)
    assert "excluded site-0: announced statistics" in caplog.text


def updates(common=0.0):
    """Three records and statistics, the most groups that a round can have."""
    names = ("a»w", "b»w", "c»w", "a»running_mean")
    rng = np.random.default_rng(0)
    return [{name: common + rng.normal(size=500) for name in names} for _ in range(SITES)]


@pytest.mark.parametrize("place", [499, 500, 1499, 1500])
def test_a_site_whose_upload_differs_from_its_sketch_in_any_record_is_named(place):
    federation = Simulator(SITES, "auto", referee=True).begin(updates())
    outcome = federation.add_to_upload(4, {place: 1}).finish()
    assert {site: why.cause for site, why in outcome.excluded.items()} == {"site-4": Cause.EXPELLED}


def against_the_trend(seen):
    leaning = zip(seen.sites, seen.trend_cosines, strict=True)
    rounds = seen.memory.get("rounds", 0) + 1
    return Ruling(
        {site: f"round {rounds:g}" for site, lean in leaning if lean < -0.5}, {"rounds": rounds}
    )


@pytest.mark.parametrize("referee", [False, True])
def test_each_record_has_a_trend_and_a_memory_of_its_own(referee):
    federation = Simulator(SITES, f"{__name__}:against_the_trend", referee=referee)
    federation.begin(updates(common=2)).finish()
    turned = updates(common=2)
    turned[4]["c»w"] *= -1
    assert federation.begin(turned).finish().excluded_texts == {"site-4": "in 'c': round 2"}


def test_the_referee_refuses_a_trend_of_the_wrong_size():
    federation = Simulator(SITES, "auto", referee=True).begin(updates()).run_until("judge")
    with pytest.raises(PeerError, match="trend"):
        federation.ask("referee", federation.forge("referee", trend=(0.0,) * 512))
