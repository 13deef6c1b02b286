"""`evaluate` and `query` are signed both ways, and counted against the site's policy."""

from copy import deepcopy

import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from secagg import SecureMod, SecureStrategy, provision
from secagg.engines.local_grid import LocalGrid
from secagg.protocol import questions
from secagg.transports.flower.questions import SIGNATURE
from tests.transports.apps import SITES, client_app, initial_arrays, signed_question


class Site:
    def __init__(self, folder, policy="", name="x"):
        self.fed, self.calls = provision(folder, sites=3), 0
        (self.fed / "sites/site-0/policy.toml").write_text(policy)
        app = ClientApp(mods=[SecureMod(self.fed)])

        def answer(message, context):
            self.calls += 1
            assert SIGNATURE not in message.content
            return Message(RecordDict({"m": MetricRecord({name: 1})}), reply_to=message)

        app.query()(answer)
        app.evaluate()(answer)
        self.grid = LocalGrid(app, 1)

    def question(self, signer=None):
        message = Message(RecordDict({"c": ConfigRecord({"column": 1})}), 100, "query")
        return signed_question(signer or self.fed, message)

    def refusal(self, message):
        (reply,) = self.grid.send_and_receive([deepcopy(message)])
        return reply.error.reason if reply.has_error() else None


def test_an_unsigned_question_is_answered_only_if_the_policy_says_so(tmp_path):
    plain = Message(RecordDict(), 100, "query")
    assert "no signature" in (strict := Site(tmp_path / "a")).refusal(plain)
    assert not strict.calls
    lenient = Site(tmp_path / "b", "answer_unsigned = true\nmax_clear_scalars = 4")
    assert lenient.refusal(plain) is None
    assert "used up" in lenient.refusal(plain)


def test_a_question_that_is_forged_or_changed_never_reaches_the_app(tmp_path):
    site = Site(tmp_path / "a")
    assert "bad request" in site.refusal(site.question(provision(tmp_path / "b", sites=3)))
    changed = site.question()
    changed.content["c"]["column"] = 2
    assert "other than what it signed" in site.refusal(changed)
    assert "other than" in site.refusal(Message(site.question().content, 100, "evaluate"))
    assert not site.calls


def test_a_question_is_answered_once_however_long_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(questions, "_REMEMBERED", 2)
    site = Site(tmp_path)
    first, second, third = (site.question() for _ in range(3))
    assert [site.refusal(each) for each in (second, first, third)] == [None] * 3
    assert all("replayed" in site.refusal(each) for each in (first, second, third))


@pytest.mark.parametrize(("name", "answers"), [("x", 6), ("x" * 64, 2)])
def test_replies_and_their_names_use_up_the_policys_limit(tmp_path, name, answers):
    site = Site(tmp_path, "max_clear_scalars = 24", name)
    refusals = [site.refusal(site.question()) for _ in range(8)]
    assert refusals[:answers] == [None] * answers
    assert all("max_clear_scalars" in each for each in refusals[answers:])


@pytest.mark.parametrize(
    "tamper",
    [lambda content: content["metrics"].update(loss=1e6), lambda content: content.pop(SIGNATURE)],
)
def test_a_reply_that_was_changed_on_the_way_does_not_count(tmp_path, tamper):
    def network(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 0 and SIGNATURE in reply.content:
            tamper(reply.content)
        return reply

    class Counting(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            return MetricRecord({"counted": sum(each.has_content() for each in replies)})

    fed = provision(tmp_path, SITES, filter="none")
    grid = LocalGrid(client_app([network, SecureMod(fed)]), SITES)
    result = SecureStrategy(Counting(), fed).start(grid, initial_arrays(), 1)
    assert result.evaluate_metrics_clientapp[1]["counted"] == SITES - 1
