"""A site's damaged state is named with a remedy that works, and its refusals under its name."""

import re
from pathlib import Path

import msgpack
import pytest
from flwr.app import ConfigRecord, RecordDict

from secagg import SecAggError, SecureMod, provision
from secagg.engines.local_grid import LocalGrid
from secagg.protocol.questions import Answered
from secagg.protocol.reasons import Cause
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site.machine import latest_progress
from secagg.services.state_check import require_whole_state
from secagg.storage.party_folder import NODES, ByName, open_party, update_policy
from secagg.tensors.layout import specs_of
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.records import all_tensors
from tests.transports.apps import SITES, client_app, initial_arrays


class Federation:
    def __init__(self, folder):
        provision(folder, sites=SITES)
        self.site = folder / "sites/site-0"
        self.grid = LocalGrid(client_app([SecureMod(folder)]), SITES)
        self.coordinator = GridCoordinator(self.grid, folder, None)

    def excluded(self):
        content = RecordDict({"arrays": initial_arrays(), "config": ConfigRecord()})
        outcome = self.coordinator.run_round("train", content, specs_of(all_tensors(content)), "")
        assert outcome.average
        return outcome.excluded

    def restart_site(self):
        """Its node then has a new id, as in a deployment."""
        first = next(
            n for n, c in self.grid._contexts.items() if c.node_config["partition-id"] == 0
        )
        self.grid._contexts[max(self.grid._contexts) + 1] = self.grid._contexts.pop(first)


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path)


@pytest.mark.parametrize("name", ["session", "progress", "answered", "revocations"])
def test_any_damage_is_named_and_the_remedy_brings_the_site_back(federation, name):
    assert federation.excluded() == {}
    Answered(scalars=3).write(open_party(federation.site)[1])
    path = federation.site / "state" / name
    whole = path.read_bytes()
    for at in range(0, len(whole), len(whole) // 40 + 1):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(SecAggError, match=f"{path} is damaged: stop the site") as caught:
                require_whole_state(federation.site)
    if name != "answered":  # which no round reads
        reason = federation.excluded()["site-0"]
        assert reason.cause is Cause.FAILED and "its stored state is damaged" in reason
    for named in re.findall(r"\S+/state/\w+", str(caught.value)):
        Path(named).unlink()
    require_whole_state(federation.site)
    federation.restart_site()
    assert federation.excluded() == {}


def test_state_that_was_stored_with_no_digest_still_opens(federation):
    federation.excluded()
    _, store = open_party(federation.site)
    session = Session.load(store, SESSION)
    store.put(SESSION, session.pack())
    assert "check" not in msgpack.unpackb(store.get(SESSION))[1]
    assert Session.load(store, SESSION) == session


def test_a_site_that_has_lost_its_session_gives_up_its_open_round(federation):
    federation.excluded()
    _, store = open_party(federation.site)
    assert latest_progress(store).state
    store.erase(SESSION)
    federation.restart_site()
    federation.coordinator.enrol("train")
    assert latest_progress(store).state is None


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    ("policy", "cause", "words"),
    [
        ('schemes = ["ckks"]', Cause.DECLINED, "does not allow the scheme"),
        ("schemes = [", Cause.FAILED, "its folder, data or task is at fault"),
    ],
)
def test_a_site_that_cannot_join_is_listed_by_name_with_its_cause(
    federation, caplog, joined, policy, cause, words
):
    if joined:
        federation.excluded()
        federation.restart_site()
    (federation.site / "policy.toml").write_text(policy)
    ((name, reason),) = federation.excluded().items()
    assert (name, reason.cause) == ("site-0", cause)
    assert words in reason and "[from" not in reason
    assert cause in [getattr(record, "event", None) for record in caplog.records]


def test_a_revoked_site_is_not_listed_as_vanished(federation, tmp_path):
    nodes = ByName.read(path := tmp_path / "coordinator" / NODES).entries
    ByName(entries={site: key for site, key in nodes.items() if site != "site-0"}).write(path)
    federation.grid._contexts.pop(min(federation.grid._contexts))
    assert federation.excluded() == {"site-0": "its organisation has revoked its key"}


def test_a_node_cannot_refuse_in_the_name_of_a_site_that_is_there(federation, monkeypatch):
    update_policy(federation.site, schemes=["ckks"])
    monkeypatch.setattr(SecureMod, "_name", lambda *_: "site-1")
    federation.restart_site()  # so that its word is the last
    assert "site-1" not in federation.excluded()
