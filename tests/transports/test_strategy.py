import json
import logging
import shutil

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower

from secagg import RoundAborted, SecAggError, SecureMod, SecureStrategy, provision
from secagg.engines.local_grid import LocalGrid
from secagg.protocol.session import Session
from secagg.storage.party_folder import open_party
from tests.transports.apps import SITES, client_app, initial_arrays, network


@pytest.fixture
def fed(tmp_path):
    return provision(tmp_path / "fed", sites=SITES)


def secure_run(fed, strategy=None, grid=None, rounds=1, **more):
    grid = grid or LocalGrid(client_app([SecureMod(fed)]), SITES)
    secure = SecureStrategy(strategy or flower.FedAvg(), fed)
    return secure.start(grid=grid, initial_arrays=initial_arrays(), num_rounds=rounds, **more)


def assert_same_model(ours, theirs):
    assert list(ours.arrays) == list(theirs.arrays)
    for name, array in theirs.arrays.items():
        assert ours.arrays[name].dtype == array.dtype
        np.testing.assert_allclose(ours.arrays[name].numpy(), array.numpy(), rtol=1e-5, atol=2e-5)


def clipped():
    return flower.DifferentialPrivacyClientSideFixedClipping(
        flower.FedAvg(fraction_evaluate=0), 0.0, 0.05, SITES
    )


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (flower.FedAvg, "none"),
        (flower.FedAvg, "auto"),
        (lambda: flower.FedAdam(eta=0.01), "none"),
        (flower.FedYogi, "none"),
        (lambda: flower.FedAdagrad(eta=0.01), "none"),
        (lambda: flower.FedProx(proximal_mu=0.1), "none"),
        (lambda: flower.FedAvgM(server_momentum=0.5), "none"),
    ],
)
def test_a_plain_flower_app_gives_the_same_model_with_and_without_us(tmp_path, make, rule):
    plain = make().start(LocalGrid(client_app(), SITES), initial_arrays(), num_rounds=3)
    secure = secure_run(provision(tmp_path, SITES, filter=rule), make(), rounds=3)
    assert_same_model(secure, plain)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert dict(getattr(secure, kind)[3]) == pytest.approx(dict(getattr(plain, kind)[3]), 1e-4)


def test_under_a_filter_fedadam_gives_the_same_parameters_as_without_us(fed):
    plain = flower.FedAdam(eta=0.01).start(LocalGrid(client_app(), SITES), initial_arrays(), 3)
    secure = secure_run(fed, flower.FedAdam(eta=0.01), rounds=3)
    for name, _ in network().named_parameters():
        np.testing.assert_allclose(secure.arrays[name].numpy(), plain.arrays[name].numpy(), 0, 2e-5)


@pytest.mark.parametrize("settings", [{"referee": True}, {"scheme": "ckks"}])
def test_a_referee_or_ckks_gives_the_same_model_too(tmp_path, settings, caplog):
    plain = flower.FedAvg().start(LocalGrid(client_app(), SITES), initial_arrays(), num_rounds=2)
    assert_same_model(secure_run(provision(tmp_path, SITES, **settings), rounds=2), plain)
    assert "fit for a simulation only" in caplog.text
    with pytest.raises(SecAggError, match="pass its address"):
        secure_run(tmp_path / "coordinator")


def test_an_address_for_a_referee_that_the_plan_lacks_is_refused(fed):
    with pytest.raises(SecAggError, match="plan has no referee"):
        SecureStrategy(flower.FedAvg(), fed, referee="127.0.0.1:1").start(None, initial_arrays())


def test_client_side_clipping_gives_the_same_model(tmp_path):
    def run(strategy, mods):
        start = ArrayRecord([np.zeros(5), np.ones((2, 3))])
        return strategy.start(LocalGrid(add_one(mods), SITES), start, num_rounds=2)

    def add_one(mods):
        app = ClientApp(mods=[*mods, fixedclipping_mod])

        @app.train()
        def train(message, context):
            step = context.node_config["partition-id"] + 1
            moved = {
                k: Array(np.asarray(v.numpy() + step)) for k, v in message.content["arrays"].items()
            }
            reply = {"arrays": ArrayRecord(moved), "metrics": MetricRecord({"num-examples": 1})}
            return Message(RecordDict(reply), reply_to=message)

        return app

    fed = provision(tmp_path, SITES, filter="none")
    assert_same_model(run(SecureStrategy(clipped(), fed), [SecureMod(fed)]), run(clipped(), []))


class Median(flower.FedMedian):
    pass


@pytest.mark.parametrize("mean_only", [False, True])
@pytest.mark.parametrize(
    ("strategy", "advice"),
    [
        (flower.FedMedian(), 'filter="auto"'),
        (Median(), 'filter="auto"'),
        (flower.Krum(), 'filter="auto"'),
        (flower.MultiKrum(), 'filter="auto"'),
        (flower.Bulyan(), 'filter="auto"'),
        (flower.FedTrimmedAvg(), 'filter="auto"'),
        (flower.QFedAvg(0.1), "use FedAvg"),
        (flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 4), "ClientSide"),
        (flower.DifferentialPrivacyClientSideAdaptiveClipping(flower.FedAvg(), 0.1, 4), "Fixed"),
        (flower.DifferentialPrivacyClientSideFixedClipping(flower.Krum(), 1, 1, 4), "Krum needs"),
    ],
)
def test_a_strategy_that_needs_each_update_is_refused_with_advice(strategy, advice, mean_only):
    with pytest.raises(SecAggError, match=advice):
        SecureStrategy(strategy, "fed", mean_only=mean_only)


def test_a_subclass_with_its_own_aggregation_needs_the_users_word(fed):
    class Own(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    class Scheduled(flower.FedAdam):
        def configure_train(self, server_round, arrays, config, grid):
            return super().configure_train(server_round, arrays, config, grid)

    patched = flower.FedAvg()
    patched.aggregate_train = print
    for strategy in (Own(), patched):
        with pytest.raises(SecAggError, match="mean_only=True"):
            SecureStrategy(strategy, fed)
    with pytest.raises(SecAggError, match="an instance of a strategy"):
        SecureStrategy(flower.FedAvg, fed)
    SecureStrategy(Own(), fed, mean_only=True)
    SecureStrategy(Scheduled(), fed)


def overwrite(contents):
    for content in contents:
        for array in content["arrays"].values():
            array.numpy()[...] = 0


class Overwriting(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        overwrite(reply.content for reply in replies)
        return super().aggregate_train(server_round, replies)


def overwriting_metrics():
    return flower.FedAvg(train_metrics_aggr_fn=lambda contents, _: overwrite(contents))


@pytest.mark.parametrize("make", [Overwriting, overwriting_metrics])
def test_a_users_own_code_gets_copies_of_the_mean_that_it_may_overwrite(fed, make):
    plain = flower.FedAvg().start(LocalGrid(client_app(), SITES), initial_arrays(), 1)
    secure = SecureStrategy(make(), fed, mean_only=True)
    grid = LocalGrid(client_app([SecureMod(fed)]), SITES)
    assert_same_model(secure.start(grid, initial_arrays(), 1), plain)


def test_flowers_own_aggregation_counts_all_sites_and_reads_the_mean_once(fed, monkeypatch, caplog):
    seen, aggregate = [], flower.fedavg.aggregate_arrayrecords

    def watched(contents, key):
        seen.extend(next(iter(content["arrays"].values())).numpy() for content in contents)
        return aggregate(contents, key)

    monkeypatch.setattr(flower.fedavg, "aggregate_arrayrecords", watched)
    caplog.set_level("INFO", "flwr")
    strategy = flower.FedAvg()
    secure_run(fed, strategy)
    assert [each.flags.writeable for each in seen] == [False]
    assert f"aggregate_train: Received {SITES} results" in caplog.text
    assert vars(strategy).keys() == vars(flower.FedAvg()).keys()


def test_a_strategy_that_sends_sites_different_configs_is_refused(fed):
    class Personal(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return [
                Message(
                    RecordDict({"arrays": arrays, "c": ConfigRecord({"lr": node})}), node, "train"
                )
                for node in grid.get_node_ids()
            ]

    with pytest.raises(SecAggError, match="different models or configs"):
        secure_run(fed, Personal())


def test_only_the_plan_says_which_metric_is_the_weight(fed):
    with pytest.raises(SecAggError, match="provision with weight_key='loss'"):
        secure_run(fed, flower.FedAvg(weighted_by_key="loss"))


class Watched(LocalGrid):
    """Records what each node is sent, and can lose or break its replies."""

    def __init__(self, app, fault=lambda node, step: None):
        super().__init__(app, SITES)
        self.fault = fault
        self.sent = {}

    def push_messages(self, messages):
        messages = list(messages)
        ids = super().push_messages(messages)
        self.sent.update(zip(ids, messages, strict=True))
        return ids

    def pull_messages(self, message_ids):
        (request,) = (self.sent[one] for one in message_ids)
        header = request.content.get("secagg", {})
        site = self.get_node_ids().index(request.metadata.dst_node_id)
        if self.fault(site, (header.get("round"), header.get("step"))):
            return []
        return super().pull_messages(message_ids)


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]


def test_a_late_site_is_listed_as_late_and_takes_part_in_the_next_round(fed, caplog):
    grid = Watched(client_app([SecureMod(fed)]), lambda site, at: (site, at) == (3, (1, "upload")))
    secure_run(fed, grid=grid, rounds=2, timeout=0.05)
    excluded = [text for text in warnings_in(caplog) if "excluded" in text]
    assert excluded == ["secagg: excluded site-3: late: no reply within 0.05 s (at upload)"]


@pytest.mark.parametrize("text", ["junk", "[" * 100_000], ids=["junk", "nested"])
def test_a_reply_that_flower_cannot_unpack_costs_only_its_sender(fed, caplog, text):
    grid = Watched(client_app([SecureMod(fed)]), lambda site, at: site == 3 and json.loads(text))
    assert secure_run(fed, grid=grid).train_metrics_clientapp
    assert any("could not unpack" in text for text in warnings_in(caplog))


def test_a_node_with_no_valid_identity_never_gets_the_model(fed, tmp_path, caplog):
    other = provision(tmp_path / "other", SITES)
    shutil.copy(other / "sites/site-3/key.json", fed / "sites/site-3")
    grid = Watched(client_app([SecureMod(fed)]))
    assert secure_run(fed, grid=grid).evaluate_metrics_clientapp
    with_model = {m.metadata.dst_node_id for m in grid.sent.values() if "arrays" in m.content}
    assert with_model == set(grid.get_node_ids()[:3])
    assert any("claims to be site-3, but its signature" in text for text in warnings_in(caplog))


def test_a_void_round_leaves_the_model_as_it_was_and_only_void_rounds_raise(fed):
    def silent_in(rounds):
        return Watched(client_app([SecureMod(fed)]), lambda site, at: site > 1 and at in rounds)

    once = secure_run(fed, grid=silent_in([(2, "train")]), rounds=2, timeout=0.05)
    assert_same_model(once, secure_run(fed))
    with pytest.raises(RoundAborted, match="every round was void") as raised:
        secure_run(fed, grid=silent_in([(1, "train"), (2, "train")]), rounds=2, timeout=0.05)
    assert {2, 3} <= raised.value.excluded.keys()


@pytest.mark.parametrize("scores", [{"other": 1.0}, {"num-examples": -75}, {"loss": [1.0, 2.0]}])
def test_odd_scores_from_one_site_do_not_end_the_run(fed, scores):
    def spoil(site, content):
        if site == 3 and "arrays" not in content:
            content["metrics"].update(scores)
        return content

    result = secure_run(fed, grid=LocalGrid(client_app([SecureMod(fed)], spoil), SITES))
    assert list(result.evaluate_metrics_clientapp[1]) == ["loss"]


def test_sites_with_no_test_rows_do_not_outvote_those_with_scores(tmp_path):
    fed = provision(tmp_path / "fed", sites=5)
    scores = {0: {"num-examples": 10, "accuracy": 0.4}, 1: {"num-examples": 30, "accuracy": 0.6}}

    def score(site, content):
        if "arrays" not in content:
            content["metrics"] = MetricRecord(scores.get(site, {"num-examples": 0}))
        return content

    result = secure_run(fed, grid=LocalGrid(client_app([SecureMod(fed)], score), 5))
    assert result.evaluate_metrics_clientapp[1]["accuracy"] == pytest.approx(0.55)


def test_a_folder_serves_one_run_after_another_and_keeps_no_secret_of_them(fed):
    assert_same_model(secure_run(fed), secure_run(fed))
    assert Session.load(open_party(fed / "sites/site-0")[1], "session").sealing_key == b""
    assert not (fed / "coordinator/state/run/round").exists()


def test_a_wrong_folder_or_an_expired_token_is_refused_before_training(fed, tmp_path, monkeypatch):
    with pytest.raises(SecAggError, match=r"there is no folder .* secagg\.provision"):
        secure_run(tmp_path / "nothing")
    with pytest.raises(SecAggError, match="folder of site-0, not of the coordinator"):
        secure_run(fed / "sites/site-0")
    monkeypatch.setattr("secagg.enrolment.organisation.DAY", -1)
    monkeypatch.setattr("secagg.enrolment.joining._require_fresh", lambda *_: None)
    with pytest.raises(SecAggError, match=r"has expired.*provision again"):
        secure_run(provision(fed, SITES))


def test_a_strategy_cannot_go_around_the_protocol_or_send_no_model(fed):
    class Pushing(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return grid.push_messages(super().configure_train(server_round, arrays, config, grid))

    class Empty(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return [Message(RecordDict(), node, "train") for node in grid.get_node_ids()]

    for strategy, cause in [(Pushing(), "must use grid.send_and"), (Empty(), "no usable model")]:
        with pytest.raises(SecAggError, match=cause):
            secure_run(fed, strategy)
