"""A run that lacks its referee or enough sites waits or stops, and uses up no round."""

from collections import Counter
from dataclasses import replace

import pytest

from secagg.engines.apps import prepared_apps
from secagg.engines.local_grid import LocalGrid
from secagg.errors import Stalled
from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.reasons import Cause
from secagg.reports.auditing import audit
from secagg.runs.loop import run_rounds
from secagg.training.torch_trainer import TorchTrainer
from secagg.transports.flower import referee_link
from secagg.transports.flower.transport import GridTransport
from secagg.transports.rpc.referee_client import RefereeClient
from tests.runs.test_resume import config

HONEST = ("attack.count=0", "filter.rule=none")


class Deployed:
    """A run's loop as a deployment calls it, with the sites in this process."""

    def __init__(self, apps, patch):
        self.told, self.reports, self.trained = [], [], Counter()
        self._grid = LocalGrid(apps.client, 4)
        self._job = replace(
            apps.job, await_sites=lambda _: None, tell=self.told.append, report=self.reports.append
        )
        train = TorchTrainer.train
        patch.setattr(TorchTrainer, "train", lambda *a: self.trained.update([a[3]]) or train(*a))

    def run(self):
        self.reports.clear()
        run_rounds(self._job, self._grid)
        assert "the log is whole" in list(audit(self._job.out))[-1]
        return [report.status for report in self.reports]


@pytest.fixture
def deployed(request, tmp_path, monkeypatch):
    settings = config(*HONEST, *getattr(request, "param", ()))
    with prepared_apps(settings, tmp_path, tmp_path, print) as apps:
        yield Deployed(apps, monkeypatch)


def fail_referee(patch, step, failures):
    """The referee does its work, and these come back in place of its next answers."""
    call = RefereeClient.call

    def lossy(client, request, timeout):
        reply = call(client, request, timeout)
        return failures.pop() if failures and request.step == step else reply

    patch.setattr(RefereeClient, "call", lossy)


def fail_sites(patch, step, failures):
    """Two of the four sites give one of these in that step, until none is left."""
    exchange = GridTransport.exchange

    def lossy(transport, requests):
        failure = (
            failures.pop() if failures and next(iter(requests.values())).step == step else None
        )
        for index, (address, reply) in enumerate(exchange(transport, requests)):
            yield address, failure if failure and index < 2 else reply

    patch.setattr(GridTransport, "exchange", lossy)


@pytest.mark.parametrize("deployed", [["aggregation.scheme=ckks"]], indirect=True)
def test_a_round_waits_for_its_referee_or_stops_and_goes_on_in_the_same_step(deployed, monkeypatch):
    monkeypatch.setattr(referee_link, "_PAUSE_SECONDS", 0)
    for step in ("hello", "key", "judge", "open"):
        fail_referee(
            monkeypatch, step, [Failure("its disk is full", Cause.FAILED), Failure("down")]
        )
        with pytest.raises(Stalled, match=f"no answer to {step}: its disk is full. No round was"):
            deployed.run()
    assert deployed.told == ["waiting up to 600 s for the referee"] * 4
    assert deployed.run() == ["completed"] * 2
    assert deployed.trained == {1: 4, 2: 4}


@pytest.mark.parametrize("deployed", [["aggregation.referee=true"]], indirect=True)
def test_a_referee_that_keeps_refusing_stops_the_run(deployed, monkeypatch):
    fail_referee(monkeypatch, "judge", [Failure("refused: no", Cause.REFUSED)] * 4)
    with pytest.raises(Stalled, match=r"refused: no .* have its operator run `secagg status`"):
        deployed.run()
    assert deployed.reports == []
    assert deployed.run() == ["completed"] * 2


@pytest.mark.parametrize("step", ["hello", "train", "upload", "confirm"])
def test_a_round_that_loses_too_many_sites_is_run_again(deployed, monkeypatch, step):
    fail_sites(monkeypatch, step, [Failure("vanished")])
    assert deployed.run() == ["completed"] * 2
    assert deployed.reports[0].warnings[0].startswith("the round was repeated, because")


def test_sites_that_keep_failing_stop_the_run_and_are_named(deployed, monkeypatch):
    fail_sites(monkeypatch, "train", [Failure("failed: no disk", Cause.FAILED)] * 3)
    with pytest.raises(Stalled, match=r"site-0, site-1: failed: no disk .* `secagg site check`"):
        deployed.run()
    assert deployed.run() == ["completed"] * 2


def test_sites_that_decline_do_not_hold_the_run_up(deployed, monkeypatch):
    fail_sites(monkeypatch, "train", [Failure("its budget is spent", Cause.DECLINED)])
    assert deployed.run() == ["void", "completed"]
