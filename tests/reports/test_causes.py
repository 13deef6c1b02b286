"""A site's cause reaches the report, which counts it as wronged only if it was judged."""

import json

import pytest
from flwr.app import Error
from flwr.common.constant import ErrorCode

from secagg.config.loading import find_config, load_config
from secagg.errors import Declined, DiskError, PeerError, SiteFault, UpdateError
from secagg.experiments.runner import run_config
from secagg.protocol.reasons import Cause
from secagg.protocol.site import contribution
from secagg.reports.comparison import StoredRun
from secagg.transports.flower.failures import failure_in

SMALL = ["engine=inprocess", "sites=4", "rounds=1", "training.steps=1", "attack.count=0"]


def run_in_which_one_site_raises(error, out, monkeypatch):
    announce = contribution.announce

    def failing(party, *arguments):
        if party.name == "site-0":
            raise error
        return announce(party, *arguments)

    monkeypatch.setattr(contribution, "announce", failing)
    run_config(load_config(find_config("quickstart"), SMALL), out, lambda report: None)
    return StoredRun.read(out)


@pytest.mark.parametrize(
    ("error", "cause", "wronged"),
    [
        (DiskError("cannot write: No space left on device"), Cause.FAILED, 0),
        (RuntimeError("a bug in the task"), Cause.FAILED, 0),
        (SiteFault("its stored update is damaged"), Cause.FAILED, 0),
        (Declined("its policy allows 2 rounds"), Cause.DECLINED, 0),
        (PeerError("coordinator", "sent another model"), Cause.REFUSED, 0),
        # Whatever the text says, the cause decides.
        (UpdateError("vanished into NaN"), Cause.UNFIT, 0.25),
    ],
)
def test_a_site_that_could_not_take_part_is_absent(tmp_path, monkeypatch, error, cause, wronged):
    run = run_in_which_one_site_raises(error, tmp_path, monkeypatch)
    assert run.summary.rounds[0].causes == {"site-0": cause}
    assert run.figures["honest_wronged"] == wronged


def test_a_summary_with_no_causes_is_read_by_its_texts(tmp_path, monkeypatch):
    run_in_which_one_site_raises(DiskError("the disk is full"), tmp_path, monkeypatch)
    summary = json.loads((tmp_path / "summary.json").read_text())
    del summary["rounds"][0]["causes"]
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert StoredRun.read(tmp_path).summary.rounds[0].cause("site-0") is Cause.FAILED


@pytest.mark.parametrize(
    ("text", "cause"),
    [("refused: coordinator lied", Cause.REFUSED), ("tensor 'w' holds NaN", Cause.REJECTED)],
)
def test_a_site_that_sends_every_error_under_one_code_is_read_by_its_text(text, cause):
    assert failure_in(Error(ErrorCode.MOD_FAILED_PRECONDITION, text)).cause is cause
