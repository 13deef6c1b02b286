"""A site never lets a plain update out, whatever the server asks."""

import pickle
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from secagg import SecureMod, SecureStrategy, provision
from secagg.engines.local_grid import LocalGrid
from secagg.errors import VerificationError
from secagg.protocol.wire import Packet
from secagg.transports.flower import records
from secagg.transports.flower.questions import SIGNATURE
from tests.transports.apps import SITES, client_app, initial_arrays, signed_question


@pytest.fixture(scope="module")
def fed(tmp_path_factory):
    return provision(tmp_path_factory.mktemp("fed"), sites=SITES, max_scalars=8)


def ask(folder, kind, answer, content=None, federation=None):
    """Send one message to an app that answers every kind of message with `answer(message)`."""
    app = ClientApp(mods=[SecureMod(folder)])
    for register in (app.train(), app.train("more"), app.evaluate(), app.query("stats")):
        register(lambda message, context: Message(answer(message), reply_to=message))
    grid = LocalGrid(app, SITES)
    message = Message(content or RecordDict(), grid.get_node_ids()[0], kind)
    if not kind.startswith("train"):
        signed_question(federation or folder, message)
    (reply,) = grid.send_and_receive([message])
    if reply.has_content():
        reply.content.pop(SIGNATURE)
    return reply


@pytest.mark.parametrize("kind", ["train", "train.more"])
@pytest.mark.parametrize(
    "header",
    [
        RecordDict(),
        RecordDict({"secagg": ConfigRecord({"step": "train"})}),
        records.packet_records(Packet("train", 1, b"unsigned")),
        records.packet_records(Packet("off", 1, b"unsigned")),
    ],
)
def test_a_train_message_outside_the_protocol_never_reaches_the_app(fed, kind, header):
    calls = []
    reply = ask(fed, kind, calls.append, RecordDict({"arrays": initial_arrays(), **header}))
    assert reply.error.reason.startswith("refused: coordinator")
    assert calls == []


def test_a_server_without_secure_strategy_gets_no_update(fed):
    result = FedAvg().start(LocalGrid(client_app([SecureMod(fed)]), SITES), initial_arrays(), 1)
    assert not result.arrays


@pytest.mark.parametrize("kind", ["evaluate", "query.stats"])
def test_a_few_scalars_may_leave(fed, kind):
    content = RecordDict(
        {"m": MetricRecord({"a": 1, "b": [0.5] * 6}), "c": ConfigRecord({"x": "ward"})}
    )
    assert ask(fed, kind, lambda _: content).content == content


@pytest.mark.parametrize("kind", ["evaluate", "query.stats"])
@pytest.mark.parametrize(
    "content",
    [
        {"arrays": ArrayRecord([np.ones(1)])},
        {"m": MetricRecord({"update": [0.5] * 9})},
        {"m": MetricRecord({f"w{index}": 0.5 for index in range(9)})},
        {"m": MetricRecord({"huge": 1 << 1000})},
        {"m": MetricRecord({"w" * 65: 1})},
        {"c": ConfigRecord({"update": bytes(65)})},
        {"c": ConfigRecord({"update": ["0.123456789"] * 5})},
        {f"w{index}": ConfigRecord() for index in range(9)},
    ],
)
def test_anything_larger_may_not(fed, kind, content):
    reply = ask(fed, kind, lambda _: RecordDict(content))
    assert reply.error.reason.startswith("its reply")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda _: int("patient 4711"), "ValueError"),
        (lambda _: Error(0, "patient 4711"), "an error"),
    ],
)
def test_the_text_of_an_apps_error_stays_on_the_site(fed, answer, cause, caplog):
    reason = ask(fed, "evaluate", answer).error.reason
    assert cause in reason
    assert "4711" not in reason
    assert "site's own log" in reason
    assert "4711" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content.pop("arrays"), "holds 0 ArrayRecords"),
        (lambda content: content.pop("metrics"), "exactly one MetricRecord"),
        (lambda content: content["metrics"].pop("num-examples"), "no number named 'num-examples'"),
        (lambda content: content["arrays"].pop("3.bias"), "no tensor named '3.bias'"),
    ],
)
def test_an_app_that_returns_no_update_is_excluded_with_the_cause(fed, spoil, cause, caplog):
    def on_one_site(site, content):
        if site == 0:
            spoil(content)
        return content

    grid = LocalGrid(client_app([SecureMod(fed)], on_one_site), SITES)
    result = SecureStrategy(FedAvg(fraction_evaluate=0), fed).start(grid, initial_arrays(), 1)
    assert result.train_metrics_clientapp
    assert any("excluded site-0" in line and cause in line for line in caplog.messages)


def test_a_config_changed_on_the_way_is_refused(fed, caplog):
    def change_config(message, context, call_next):
        if "config" in message.content and context.node_config["partition-id"] == 0:
            message.content["config"]["learning-rate"] = 0
        return call_next(message, context)

    grid = LocalGrid(client_app([change_config, SecureMod(fed)]), SITES)
    SecureStrategy(FedAvg(fraction_evaluate=0), fed).start(grid, initial_arrays(), 1)
    assert "excluded site-0: refused: coordinator sent a model other than" in caplog.text


def test_a_site_given_another_run_config_is_left_out(fed, caplog):
    def change_run_config(message, context, call_next):
        context.run_config["epochs"] = int(context.node_config["partition-id"] == 0)
        return call_next(message, context)

    grid = LocalGrid(client_app([change_run_config, SecureMod(fed)]), SITES)
    SecureStrategy(FedAvg(fraction_evaluate=0), fed).start(grid, initial_arrays(), 1)
    assert "excluded site-0: its run config is not the other sites'" in caplog.text


@pytest.mark.parametrize("folder", ["nowhere", "coordinator"])
def test_a_site_without_its_folder_answers_nothing(fed, folder):
    assert (
        "its folder, data or task is at fault"
        in ask(fed / folder, "evaluate", lambda _: RecordDict(), federation=fed).error.reason
    )


def test_a_site_can_be_given_its_own_folder_alone(fed):
    assert ask(
        fed / "sites/site-2", "evaluate", lambda _: RecordDict(), federation=fed
    ).has_content()


def test_a_tensors_header_cannot_make_a_site_allocate():
    header = BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
    )
    lying = Array("float64", (1,), "numpy.ndarray", header.getvalue() + bytes(8))
    with pytest.raises(VerificationError, match="not a NumPy array"):
        records.sole_tensors(RecordDict({"arrays": ArrayRecord({"w": lying})}))


def test_a_node_beyond_the_plans_sites_answers_nothing(fed, caplog):
    grid = LocalGrid(client_app([SecureMod(fed)]), SITES + 1)
    (reply,) = grid.send_and_receive([Message(RecordDict(), grid.get_node_ids()[-1], "evaluate")])
    assert reply.has_error()
    assert "has 4 sites, and the partition-id here is 4" in caplog.text


@pytest.mark.parametrize("policy", ["share_scores = false", "require_referee = true"])
def test_a_sites_policy_can_keep_its_scores_at_home(tmp_path, policy):
    (provision(tmp_path, SITES) / "sites/site-0/policy.toml").write_text(policy)
    calls = []
    assert ask(tmp_path, "evaluate", calls.append).error.reason.startswith("its policy")
    assert calls == []


def test_an_app_is_given_its_model_as_flower_would_give_it(fed):
    seen = []

    def look(message, context, call_next):
        seen.append(message.content["arrays"])
        return call_next(message, context)

    grid = LocalGrid(client_app([SecureMod(fed), look]), SITES)
    SecureStrategy(FedAvg(fraction_evaluate=0), fed).start(grid, initial_arrays(), 1)
    assert {type(array.data) for record in seen for array in record.values()} == {bytes}
    assert [list(record.items()) for record in seen] == [list(initial_arrays().items())] * SITES


@pytest.mark.parametrize(
    "use",
    [
        lambda array: array,
        lambda array: array.numpy().tolist(),
        lambda array: array.numpy().flags.writeable,
        lambda array: type(array.data),
        lambda array: array.object_id,
        lambda array: replace(array, stype="other"),
        lambda array: pickle.loads(pickle.dumps(array)),  # noqa: S301
        lambda array: setattr(array, "data", Array(np.ones(2)).data) or array.numpy().tolist(),
    ],
)
def test_a_lent_array_is_to_an_app_as_any_other(use):
    plain = RecordDict({"arrays": ArrayRecord([np.asfortranarray(np.arange(6.0).reshape(2, 3))])})
    given = records.without_packet(records.lent(plain))
    assert use(given["arrays"]["0"]) == use(plain["arrays"]["0"])


def test_a_lent_model_is_hashed_with_no_copy_and_an_app_cannot_change_it():
    plain = RecordDict({"arrays": ArrayRecord([np.arange(6.0)])})
    given = records.without_packet(records.lent(plain))
    given["arrays"]["0"].numpy()[:] = 0
    assert np.shares_memory(records.sole_tensors(given)["0"], records.sole_tensors(plain)["0"])
    assert given["arrays"]["0"].numpy().tolist() == list(range(6))


def test_queued_messages_share_one_copy_of_the_model():
    given, app = [], ClientApp()
    app.train()(lambda message, _: given.append(message) or Message(RecordDict(), reply_to=message))
    grid, content = LocalGrid(app, 2), records.lent(RecordDict({"arrays": initial_arrays()}))
    grid.send_and_receive([Message(content, node, "train") for node in grid.get_node_ids()])
    first, second = (message.content["arrays"]["0.weight"] for message in given)
    assert first is not second
    assert first.data is second.data


def test_a_tensor_is_read_from_any_buffer():
    plain = RecordDict({"arrays": initial_arrays()})
    np.testing.assert_equal(records.sole_tensors(records.lent(plain)), records.sole_tensors(plain))


def test_a_payload_that_is_no_buffer_is_not_a_message():
    content = records.packet_records(Packet("upload", 1, b"said", b"bulk"))
    content[records.PAYLOAD]["bulk"].data = "text"
    with pytest.raises(VerificationError, match="not a secagg message"):
        records.read_packet(content)
