import json
import shutil
import stat

import pytest

from secagg import SecAggError, provision
from secagg.protocol.policy import Policy
from secagg.storage.party_folder import open_party


@pytest.fixture
def fed(tmp_path):
    return provision(tmp_path / "fed", sites=["north", "south", "west"])


def contents(folder, pattern):
    return {path: path.read_bytes() for path in folder.rglob(pattern)}


def test_each_party_gets_its_own_key_and_no_other_and_only_its_owner_can_read_it(fed):
    keys = {
        path: json.loads(text)["private_key"]
        for path, text in contents(fed, "*.json").items()
        if b"private_key" in text
    }
    assert len(set(keys.values())) == len(keys) == 8
    assert [path.name for path in keys if path.parent == fed / "sites/north"] == ["key.json"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}


def test_provisioning_again_renews_tokens_and_replaces_no_key(fed):
    kept = contents(fed, "*key.*") | contents(fed, "plan.json")
    tokens = contents(fed, "token.json")
    provision(fed, sites=["north", "south", "west"])
    assert {path: path.read_bytes() for path in kept} == kept
    assert all(path.read_bytes() != token for path, token in tokens.items())


def test_provisioning_again_with_other_settings_changes_nothing(fed):
    before = contents(fed, "*.json")
    with pytest.raises(SecAggError, match="different 'filter'"):
        provision(fed, sites=["north", "south", "west"], filter="none")
    assert contents(fed, "*.json") == before


def test_a_key_that_was_moved_away_is_not_replaced(fed):
    shutil.rmtree(fed / "sites/west")
    with pytest.raises(SecAggError, match=r"west/key\.json is missing"):
        provision(fed, sites=["north", "south", "west"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sites": ["a", "b", "../c"]}, "sites: .* is not a name"),
        ({"sites": ["a", "b", "a"]}, "'a' is listed twice"),
        ({"sites": ["a", "b", "coordinator"]}, "reserved"),
        ({"sites": 3, "weights": [1, 2, 0]}, "site-2.weight"),
    ],
)
def test_a_wrong_argument_writes_nothing(tmp_path, arguments, cause):
    with pytest.raises(SecAggError, match=cause):
        provision(tmp_path / "fed", **arguments)
    assert not (tmp_path / "fed").exists()


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def without(organisation):
    return lambda file: {"entries": {k: v for k, v in file["entries"].items() if k != organisation}}


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("plan.json", lambda plan: {**plan, "colluders": 0}, "not signed by"),
        ("plan.json", lambda plan: {**plan, "format": 3}, "not a plan that this release reads"),
        ("plan-signatures.json", without("west"), "not signed by west"),
        ("roots.json", without("west"), "no root for west"),
        ("key.json", lambda key: {**key, "private_key": "AAAA"}, "key.json is damaged"),
        ("key.json", lambda key: {**key, "owner": "east"}, "'east', who is not in the plan"),
        ("revocations.json", without("west"), "west's revocation list is bad"),
        ("key.json", lambda key: [key], "key.json is damaged"),
    ],
)
def test_a_changed_file_is_refused_without_quoting_the_key(fed, file, change, cause):
    folder = fed / "sites/north"
    secret = json.loads((folder / "key.json").read_text())["private_key"]
    open_party(folder)
    edit(folder / file, change)
    with pytest.raises(SecAggError, match=cause) as caught:
        open_party(folder)
    assert secret[:12] not in str(caught.value)


def test_a_site_reads_its_own_policy(fed):
    policy = fed / "sites/north/policy.toml"
    policy.write_bytes(b"\xef\xbb\xbfmin_sites = 3\r\nmax_share = 1\r\n")
    assert open_party(policy.parent)[0].policy == Policy(min_sites=3)
    policy.write_text("max_shar = 0.5")
    with pytest.raises(SecAggError, match="max_shar: unknown key"):
        open_party(policy.parent)
    policy.write_text("max_share = 0,5")
    with pytest.raises(SecAggError, match="not UTF-8 TOML"):
        open_party(policy.parent)


def test_a_missing_file_is_named(fed):
    (fed / "sites/north/token.json").unlink()
    with pytest.raises(SecAggError, match=r"cannot read .*token\.json"):
        open_party(fed / "sites/north")
