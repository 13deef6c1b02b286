"""A site that is restored from a backup gets no budget back, and uses no seed twice."""

import shutil

import pytest
from flwr.serverapp.strategy import FedAvg

from secagg import SecureMod, SecureStrategy, provision
from secagg.engines.local_grid import LocalGrid
from secagg.protocol.messages import Upload
from secagg.protocol.site.machine import Progress, latest_progress
from secagg.storage import rollback
from secagg.storage.party_folder import open_party
from tests.simulator import Simulator, read
from tests.transports.apps import SITES, client_app, initial_arrays


class Deployment:
    """Each site is given only its own folder."""

    def __init__(self, folder, policy=""):
        self.fed, self.backup = provision(folder / "fed", SITES, filter="none"), folder / "backup"
        self.site = self.fed / "sites/site-0"
        (self.site / "policy.toml").write_text(policy.format(folder=folder))

    def run(self, rounds=1, before=lambda number: None):
        """Return how many sites were in each round's sum."""
        counts = []

        def mod(message, context, call_next):
            own = self.fed / f"sites/site-{context.node_config['partition-id']}"
            return SecureMod(own)(message, context, call_next)

        class Counting(FedAvg):
            def configure_train(self, server_round, *args):
                before(server_round)
                return super().configure_train(server_round, *args)

            def aggregate_train(self, server_round, replies):
                counts.append(sum(each.has_content() for each in replies))
                return super().aggregate_train(server_round, replies)

        strategy = SecureStrategy(Counting(fraction_evaluate=0), self.fed, mean_only=True)
        strategy.start(LocalGrid(client_app([mod]), SITES), initial_arrays(), rounds)
        return counts

    def back_up(self):
        shutil.copytree(self.site, self.backup)

    def restore(self, part=""):
        shutil.rmtree(self.site / part)
        shutil.copytree(self.backup / part, self.site / part)


@pytest.mark.parametrize(
    ("policy", "part"), [("max_rounds = 2", "state"), ("max_rounds = 2\nmark = '{folder}/m'", "")]
)
def test_a_mark_outside_the_backup_keeps_the_count_of_rounds(tmp_path, policy, part, caplog):
    deployment = Deployment(tmp_path, policy)
    assert deployment.run() == [4]
    deployment.back_up()
    assert deployment.run() == [4]
    deployment.restore(part)
    assert deployment.run() == [3]
    assert "it has begun them all" in caplog.text


def test_a_whole_folder_with_a_budget_waits_for_its_operator(tmp_path, caplog):
    deployment = Deployment(tmp_path, "max_rounds = 5")
    deployment.run()
    deployment.back_up()
    deployment.restore()
    assert deployment.run() == [3]
    assert "cannot tell how much budget is left" in caplog.text
    (deployment.site / "mark/counts.json").unlink()
    assert deployment.run() == [4]


@pytest.mark.parametrize("part", ["", "state"])
def test_a_site_restored_during_a_run_joins_it_again_with_new_keys(tmp_path, part, caplog):
    deployment, keys = Deployment(tmp_path), []

    def before(number):
        if number == 2:
            deployment.back_up()
        if number == 3:
            deployment.restore(part)
        keys.append(open_party(deployment.site)[1].get("session"))

    counts = deployment.run(5, before)
    assert counts[:2] + counts[3:] == [4] * 4
    assert caplog.text.count("restored from a backup") == 1
    assert keys[4] not in (None, keys[2])


def test_spent_privacy_is_not_refunded(tmp_path):
    folder = Deployment(tmp_path).site
    party, store = open_party(folder)
    for answers in (1, 2):
        with rollback.marking(folder, party, store):
            Progress(run=b"r", round=1, answers=answers, spent={"p": answers / 4}).save(
                store, "progress"
            )
    store.erase("progress")
    with rollback.marking(folder, party, store):
        assert latest_progress(store).spent == {"p": 0.5}


def test_a_crash_while_the_mark_moves_is_not_taken_for_a_restore(tmp_path, monkeypatch):
    rollback.Mark(begun=1).place(tmp_path)
    monkeypatch.setattr(rollback.Mark, "write", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rollback.Mark(begun=2).place(tmp_path)
    assert rollback.Mark.original(tmp_path) == rollback.Mark(begun=1)


def test_a_backup_from_before_the_upload_holds_no_self_seed():
    simulator = Simulator(4).begin().run_until("upload")
    store = simulator.stores["site-0"]
    backup = bytes(store.get("progress"))
    first = read(Upload, simulator.ask(0)).commitments["site-0"]
    store.put("progress", backup)
    assert read(Upload, simulator.ask(0)).commitments["site-0"] != first
