"""An app on Flower's older API, with SecureMod and SecureWorkflow in place of SecAgg+."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import fixedclipping_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as flower
from flwr.server.workflow import DefaultWorkflow

from secagg import RoundAborted, SecAggError, SecureMod, SecureWorkflow, provision
from secagg.engines.local_grid import LocalGrid
from secagg.protocol.session import Session
from secagg.reports.auditing import audit
from secagg.storage.party_folder import open_party
from secagg.transports.flower import legacy
from tests.transports.apps import SITES, network, signed_question

EXAMPLE = Path(__file__).parents[2] / "examples/numpy_client.py"
VARIANCE = 4  # its position in the network's state
PARAMETERS = (0, 1, 2, 6, 7)


def arrays_of(model):
    return [tensor.numpy().copy() for tensor in model.state_dict().values()]


class Client(NumPyClient):
    def __init__(self, site, spoil, seen):
        self.site, self.spoil, self.seen, self.model = site, spoil, seen, network()
        generator = torch.Generator().manual_seed(site)
        self.inputs = torch.randn(20 + 5 * site, 6, generator=generator)

    def loss(self, parameters):
        self.seen.add(self.site)
        state = zip(self.model.state_dict(), map(torch.tensor, parameters), strict=True)
        self.model.load_state_dict(dict(state))
        return (self.model(self.inputs) - self.inputs[:, :1]).square().mean()

    def get_parameters(self, config):
        return arrays_of(self.model)

    def get_properties(self, config):
        return config

    def fit(self, parameters, config):
        (loss := self.loss(parameters)).backward()
        for parameter in self.model.parameters():
            parameter.data -= 0.1 * parameter.grad
        trained = self.spoil(self.site, parameters, arrays_of(self.model))
        return trained, len(self.inputs), {"loss": loss.item(), "ward": "oncology"}

    def evaluate(self, parameters, config):
        return self.loss(parameters).item(), len(self.inputs), {}


def grid_of(mods, spoil=lambda site, sent, trained: trained, seen=None):
    def client_fn(context):
        site = context.node_config["partition-id"]
        return Client(site, spoil, set() if seen is None else seen).to_client()

    return LocalGrid(ClientApp(client_fn, mods), SITES)


def strategy_of(kind=flower.FedAvg, **options):
    return kind(initial_parameters=ndarrays_to_parameters(arrays_of(network())), **options)


def run(grid, workflow, strategy, rounds=2):
    """Return the last model, and the run's history."""
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), ServerConfig(rounds), strategy)
    DefaultWorkflow(fit_workflow=workflow)(grid, context)
    return [each.numpy() for each in context.state["parameters"].values()], context.history


@pytest.fixture
def fed(tmp_path):
    return provision(tmp_path / "fed", SITES)


@pytest.mark.parametrize("rule", ["none", "auto"])
@pytest.mark.long
def test_the_example_learns_with_every_site_as_a_plain_loop_does(
    tmp_path, monkeypatch, capsys, caplog, rule
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("secagg.provision", lambda *a, **k: provision(*a, **k, filter=rule))
    example, context = runpy.run_path(str(EXAMPLE)), Context(1, 0, {}, RecordDict(), {})
    example["server"](LocalGrid(example["client"], example["SITES"]), context)
    assert float(capsys.readouterr().out.split()[-1]) > 0.85
    assert "excluded" not in caplog.text

    model = [np.zeros((64, 10)), np.zeros(10)]
    for _ in range(example["ROUNDS"]):
        fits = [example["Client"](site).fit(model, {}) for site in range(example["SITES"])]
        sizes = [size for _, size, _ in fits]
        model = [np.average([fit[0][i] for fit in fits], 0, sizes) for i in range(2)]
    for ours, plain in zip(context.state["parameters"].values(), model, strict=True):
        np.testing.assert_allclose(ours.numpy(), plain, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "options", "rule"),
    [
        (flower.FedAvg, {"inplace": False}, "auto"),
        (flower.FedAvgM, {"server_momentum": 0.5}, "none"),
        (flower.FedAdam, {"eta": 0.01, "tau": 1e-3}, "auto"),
    ],
)
def test_a_strategy_gives_the_same_model_and_metrics_as_without_us(tmp_path, kind, options, rule):
    def mean_loss(replies):
        return {"loss": np.average([m["loss"] for _, m in replies], 0, [n for n, _ in replies])}

    fed = provision(tmp_path, SITES, filter=rule)
    (ours, history), (plain, plain_history) = (
        run(grid_of(mods), flow, strategy_of(kind, fit_metrics_aggregation_fn=mean_loss, **options))
        for mods, flow in (([SecureMod(fed)], SecureWorkflow(fed)), ([], None))
    )
    for at in range(len(plain)) if kind is flower.FedAvg else PARAMETERS:
        np.testing.assert_allclose(ours[at], plain[at], atol=2e-5)
    for losses in (lambda h: h.losses_distributed, lambda h: h.metrics_distributed_fit["loss"]):
        np.testing.assert_allclose(losses(history), losses(plain_history), rtol=1e-4)


def test_client_side_clipping_clips(tmp_path):
    fed, first = provision(tmp_path, SITES, filter="none"), [np.zeros(4)]

    class Far(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + 1], 1, {}

    app = ClientApp(lambda context: Far().to_client(), [SecureMod(fed), fixedclipping_mod])
    inner = flower.FedAvg(fraction_evaluate=0, initial_parameters=ndarrays_to_parameters(first))
    strategy = flower.DifferentialPrivacyClientSideFixedClipping(inner, 0.0, 0.5, SITES)
    model, _ = run(LocalGrid(app, SITES), SecureWorkflow(fed), strategy, rounds=1)
    np.testing.assert_allclose(model[0], 0.25, atol=1e-6)


def test_the_filter_rejects_a_scaled_update(fed, caplog):
    def scale(site, sent, trained):
        for at in PARAMETERS if site == 3 else ():
            trained[at] = sent[at] + 50 * (trained[at] - sent[at])
        return trained

    model, _ = run(grid_of([SecureMod(fed)], scale), SecureWorkflow(fed), strategy_of())
    assert caplog.text.count("excluded site-3") == caplog.text.count("excluded") == 2
    assert np.abs(model[0] - arrays_of(network())[0]).max() < 0.2


def test_batch_norm_is_known_without_names_and_takes_no_step(fed, caplog):
    def shrink(site, sent, trained):
        trained[VARIANCE] /= 1000 if site == 3 else 1
        return trained

    models = [
        run(grid_of([SecureMod(fed)], shrink), SecureWorkflow(fed), strategy_of(kind), rounds=1)[0]
        for kind in (flower.FedAvg, flower.FedAdam)
    ]
    assert "excluded site-3: statistics" in caplog.text
    np.testing.assert_allclose(models[1][VARIANCE], models[0][VARIANCE], atol=1e-6)


def test_a_server_cannot_have_a_parameter_sketched_apart_by_naming_it(fed, monkeypatch):
    class Renaming(SecureWorkflow):
        def _begin(self, grid):
            monkeypatch.undo()  # the sites go by the real names
            return super()._begin(grid)

    names = legacy.names_of(arrays_of(network()))
    monkeypatch.setattr(legacy, "names_of", lambda _: [*names[:-1], "7.running_mean"])
    with pytest.raises(RoundAborted, match=r"no tensor named '7\.running_mean'"):
        run(grid_of([SecureMod(fed)]), Renaming(fed), strategy_of(), rounds=1)


class Saving(flower.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        self.metrics = [result.metrics for _, result in results]
        return super().aggregate_fit(server_round, results, failures)


@pytest.mark.parametrize(
    ("strategy", "advice"),
    [
        (strategy_of(flower.FedMedian), 'filter="auto"'),
        (strategy_of(flower.Krum), 'filter="auto"'),
        (strategy_of(flower.QFedAvg), "use FedAvg"),
        (flower.DifferentialPrivacyServerSideFixedClipping(strategy_of(), 1, 1, 4), "ClientSide"),
        (strategy_of(Saving), "mean_only=True"),
        (flower.FedAvg(), "give the strategy initial_parameters"),
    ],
)
def test_what_cannot_work_is_refused_before_any_site_trains(fed, strategy, advice):
    with pytest.raises(SecAggError, match=advice):
        run(grid_of([SecureMod(fed)], seen=(seen := set())), SecureWorkflow(fed), strategy)
    assert not seen


def test_a_strategy_sees_only_the_mean_of_the_metrics_that_are_numbers(fed):
    strategy = strategy_of(Saving)
    run(grid_of([SecureMod(fed)]), SecureWorkflow(fed, mean_only=True), strategy, rounds=1)
    assert strategy.metrics == [{"loss": strategy.metrics[0]["loss"]}] * SITES
    assert not {"aggregate_fit", "configure_evaluate"} & vars(strategy).keys()


def test_different_configs_for_the_sites_are_refused(fed):
    class Personal(flower.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            asked = super().configure_fit(server_round, parameters, client_manager)
            return [(node, type(ins)(parameters, {"lr": node.cid})) for node, ins in asked]

    with pytest.raises(SecAggError, match="different models or configs"):
        run(grid_of([SecureMod(fed)]), SecureWorkflow(fed), strategy_of(Personal))


def test_a_site_gives_no_plain_model_and_few_properties(fed):
    grid = grid_of([SecureMod(fed)])
    assert not run(grid, None, strategy_of())[1].metrics_distributed_fit

    def ask(kind, **config):
        content = RecordDict({f"{kind.replace('_', '')}ins.config": ConfigRecord(config)})
        message = signed_question(fed, Message(content, grid.get_node_ids()[0], kind))
        return grid.send_and_receive([message])[0]

    assert "initial_parameters" in ask("get_parameters").error.reason
    assert ask("get_properties", gpu=True).content["getpropertiesres.properties"]["gpu"]
    assert "max_scalars" in ask("get_properties", model=bytes(1000)).error.reason


def test_a_node_with_no_valid_identity_gets_no_model_to_evaluate(fed, tmp_path):
    shutil.copy(
        provision(tmp_path / "other", SITES) / "sites/site-3/key.json", fed / "sites/site-3"
    )
    sent_a_model = set()

    def watch(message, context, call_next):
        if any(isinstance(each, ArrayRecord) for each in message.content.values()):
            sent_a_model.add((context.node_config["partition-id"], message.metadata.message_type))
        return call_next(message, context)

    run(grid_of([watch, SecureMod(fed)]), SecureWorkflow(fed), strategy_of())
    assert sent_a_model == {(site, kind) for site in range(3) for kind in ("train", "evaluate")}


def test_a_run_whose_every_round_is_void_raises_and_keeps_the_sites_text_at_home(fed):
    grid = grid_of([SecureMod(fed)], lambda *_: int("patient 4711"))
    with pytest.raises(RoundAborted, match="every round was void") as raised:
        run(grid, SecureWorkflow(fed), strategy_of())
    assert sorted(raised.value.excluded) == list(range(SITES))
    assert "4711" not in str(raised.value)


@pytest.mark.parametrize(("loss", "rows"), [(np.nan, 0), (np.nan, 5), (1.0, 1 - SITES)])
def test_one_sites_unusable_score_is_left_out(fed, monkeypatch, loss, rows):
    monkeypatch.setattr(
        Client, "evaluate", lambda s, *_: (2.0, 1, {}) if s.site else (loss, rows, {})
    )
    strategy = strategy_of()
    _, history = run(grid_of([SecureMod(fed)]), SecureWorkflow(fed), strategy)
    assert history.losses_distributed == [(1, 2.0), (2, 2.0)]
    assert not vars(strategy).keys() & {"configure_evaluate", "aggregate_evaluate"}


@pytest.mark.parametrize("weights", [None, [50] * SITES])
def test_a_filter_that_voids_every_round_points_to_undeclared_weights(tmp_path, weights):
    def spoil(site, sent, trained):
        return [*trained[:-1], trained[-1] + (0 if site else 100)]

    fed = provision(tmp_path, SITES, min_sites=SITES, weights=weights)
    with pytest.raises(RoundAborted) as raised:
        run(grid_of([SecureMod(fed)], spoil), SecureWorkflow(fed), strategy_of(), 1)
    assert ("weights=" in str(raised.value)) == (weights is None)


def test_the_last_round_closes_the_audit_log_and_erases_the_sites_secrets(fed, tmp_path):
    run(grid_of([SecureMod(fed)]), SecureWorkflow(fed, audit=tmp_path / "out"), strategy_of())
    assert "whole: 2 rounds" in list(audit(tmp_path / "out/audit.jsonl"))[-1]
    workflow = SecureWorkflow(fed)
    for _ in range(2):
        run(grid_of([SecureMod(fed)]), workflow, strategy_of())
        assert Session.load(open_party(fed / "sites/site-0")[1], "session").sealing_key == b""
