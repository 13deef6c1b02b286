"""Organisations that exchange public files, and the mistakes that people make with them."""

import base64
import json
import re
import shutil
import time
from pathlib import Path

import pytest

from secagg import SecAggError
from secagg.enrolment.organisation import open_organisation
from secagg.enrolment.public_files import Bulletin
from secagg.services.preflight import own_checks
from secagg.storage.party_folder import ByName, open_party
from tests.commands import SITES, agree, enrol_everyone, secagg


@pytest.fixture(autouse=True)
def enrolled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    enrol_everyone()


def contents(pattern, folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob(pattern) if path.is_file()}


def refused(line, cause):
    before = contents("*.json")
    with pytest.raises(SecAggError, match=cause):
        secagg(line)
    assert contents("*.json") == before


def edit_plan(**changes):
    plan = json.loads(Path("plan.json").read_text())
    Path("plan.json").write_text(json.dumps(plan | {k: f(plan[k]) for k, f in changes.items()}))


def test_running_everything_twice_replaces_no_key_and_no_plan():
    agree()
    kept = contents("*key.*") | contents("plan.json") | contents("tls-*")
    enrol_everyone()
    agree()
    assert len(contents("*key.*")) == 14
    assert {path: path.read_bytes() for path in kept} == kept


def test_no_private_key_is_in_a_file_that_travels():
    agree()
    bodies = [json.loads(path.read_text()).get("body", "") for path in Path().glob("*.json")]
    travelling = b"".join(map(base64.urlsafe_b64decode, bodies))
    assert open_party(Path("east"))[0].token[20:60].encode() in travelling
    for path, text in contents("*key.*").items():
        secret = json.loads(text)["private_key"].encode() if path.suffix == ".json" else None
        assert (
            secret not in travelling if secret else base64.urlsafe_b64encode(text) not in travelling
        )


def test_signing_first_shows_the_plan_and_takes_no_for_an_answer():
    secagg("plan propose local *.bulletin.json --set filter.rule=none")
    before = contents("*.json")
    shown = secagg("plan sign east-root plan.json", answer="n\n", status=1)
    assert contents("*.json") == before
    assert Bulletin.read_signed(Path("west.bulletin.json")).fingerprint in shown
    for words in ("Up to 0 may be missing", "There is no filter", "west will ATTACK", "10 rounds"):
        assert words in shown


def test_a_plan_cannot_steer_the_terminal_of_whoever_signs_it():
    secagg("plan propose local *.bulletin.json")
    edit_plan(weight_key=lambda _: "\x1b[2J", filter=lambda old: old | {"rule": "a\nb"})
    shown = secagg("plan sign east-root plan.json --yes")
    assert "\\u001b[2J" in shown and "a\\nb" in shown


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"roots": lambda old: old | {"east": "0" * 64}}, "does not name east with the root"),
        ({"roots": lambda old: old | {"extra": "0" * 64}}, "one root for each"),
        ({"sites": lambda old: old | {"ghost": old["east"]}}, "ghost under east, which has not"),
        ({"experiment": lambda old: old | {"engine": "inprocess"}}, "only a party itself may set"),
        (
            {"experiment": lambda old: old | {"data": {"name": "fashion-mnist", "path": "/etc"}}},
            "only a party itself may set",
        ),
    ],
    ids=["root", "extra root", "site", "engine", "path"],
)
def test_an_organisation_does_not_sign(changes, cause):
    secagg("plan propose local *.bulletin.json")
    edit_plan(**changes)
    refused("plan sign east-root plan.json --yes", cause)


def test_files_as_mail_programs_and_editors_save_them_work_the_same():
    def resave():
        for path in Path().glob("*.json"):
            text = path.read_text(encoding="utf-8-sig")
            path.write_text(f"{text}\n", encoding="utf-8-sig", newline="\r\n")

    secagg("plan propose local *.bulletin.json")
    for name in SITES:
        shutil.copy(f"{name}.bulletin.json", f"{name}(1).bulletin.json")  # an earlier download
        secagg(f"plan sign {name}-root plan.json --yes")
        resave()
    assert "east is in plan" in secagg("accept east *.bulletin.json")


def test_a_plan_that_one_organisation_has_not_signed_is_not_accepted():
    secagg("plan propose local *.bulletin.json")
    refused("accept east *.bulletin.json", "this folder needs a plan")
    for name in ("north", "east"):
        secagg(f"plan sign {name}-root plan.json --yes")
    refused("accept east *.bulletin.json", "still needs the signature of west")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("west", "another root than the one that the plan"), ("east", "than this folder was made")],
)
def test_a_wrong_root_is_named(name, cause):
    agree()
    shutil.copy(f"{name}.bulletin.json", "true.json")
    secagg(f"org init impostor --name {name}")
    refused(f"accept east {name}.bulletin.json", cause)
    refused(f"accept east {name}.bulletin.json true.json", "two different roots")
    refused(f"org enrol impostor {name}.request.json", "asks another root")


def test_an_older_or_an_expired_bulletin_is_refused(monkeypatch):
    agree()
    shutil.copy("west.bulletin.json", "old.json")
    secagg("org revoke west-root west")
    secagg("accept east west.bulletin.json")
    refused("accept east old.json", "older than version")
    later = time.time() + 31 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    refused("accept north west.bulletin.json", "has expired .* `secagg org renew`")


def test_a_revoked_site_comes_back_only_with_new_keys():
    agree()
    secagg("org revoke west-root west")
    secagg("accept hub west.bulletin.json")
    assert sorted(ByName.find(Path("hub/nodes.json"))) == ["east", "north"]
    refused("accept west west.bulletin.json", "it was revoked")
    refused("org enrol west-root west.request.json", "was revoked")
    secagg("site init west-again --name west --org west.bulletin.json")
    secagg("org enrol west-root west.request.json")
    for folder in ("hub", "west-again"):
        secagg(f"accept {folder} *.bulletin.json")
    assert len(ByName.find(Path("hub/nodes.json"))) == 3
    refused("accept west west.bulletin.json", "has no token for the key")


def test_an_organisation_cannot_speak_for_anothers_members():
    agree()
    nodes, certificate = Path("hub/nodes.json").read_bytes(), Path("east/tls-peer.pem").read_bytes()
    secagg("site init spare --name east --org west.bulletin.json")
    secagg("coordinator init spare-hub --org west.bulletin.json")
    for request in ("east", "coordinator"):
        secagg(f"org enrol west-root {request}.request.json")
    for folder in ("hub", "east"):
        secagg(f"accept {folder} west.bulletin.json")
    assert Path("hub/nodes.json").read_bytes() == nodes
    assert Path("east/tls-peer.pem").read_bytes() == certificate
    refused("plan propose local *.bulletin.json --out new.json", "have enrolled")


def test_a_bulletin_that_was_changed_is_refused():
    agree()
    envelope = json.loads(Path("west.bulletin.json").read_text())
    body = base64.urlsafe_b64decode(envelope["body"]).replace(b'"days":30', b'"days":31')
    envelope["body"] = base64.urlsafe_b64encode(body).decode()
    Path("west.bulletin.json").write_text(json.dumps(envelope))
    refused("accept east west.bulletin.json", "was changed after it was signed")


@pytest.mark.parametrize("field", ["plan_signature", "revocations"])
def test_a_bulletin_with_a_bad_part_cannot_spoil_a_folder(field):
    agree()
    with open_organisation(Path("west-root")) as west:
        spoilt = west.bulletin.model_copy(
            update={field: b"x" + getattr(west.bulletin, field)[1:-1]}
        )
        spoilt.write_signed(west.root, Path("west.bulletin.json"))
    refused("accept east west.bulletin.json", "signature does not verify")


def test_a_second_plan_replaces_the_first_and_the_root_keeps_both():
    agree()
    refused("plan propose local *.bulletin.json --set rounds=3", "holds another plan")
    agree("--set rounds=3", "second.json")
    assert open_party(Path("east"))[0].plan.experiment["rounds"] == 3
    assert len(contents("*", "east-root/plans")) == 2


def test_an_organisation_that_has_signed_the_next_plan_still_renews_this_one(monkeypatch):
    agree()
    before = open_party(Path("east"))[0]
    secagg("plan propose local *.bulletin.json --set rounds=3 --out second.json")
    secagg("plan sign east-root second.json --yes")
    later = time.time() + 20 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    secagg("org renew east-root")
    assert "still needs the signature of north, west" in secagg("accept east east.bulletin.json")
    after = open_party(Path("east"))[0]
    assert after.plan == before.plan
    assert after.gate.verify_token(after.token, "east", later).expires > later + 29 * 86_400


def test_a_bulletin_keeps_its_first_format_until_it_needs_more():
    agree()
    assert Bulletin.read_signed(Path("east.bulletin.json")).format == 1
    agree("--set rounds=3", "second.json")
    assert Bulletin.read_signed(Path("east.bulletin.json")).format == 2


def test_a_cancelled_plan_is_not_signed_or_run_again():
    agree()
    secagg("plan cancel west-root plan.json")
    refused("plan sign west-root plan.json --yes", "has cancelled this plan")
    secagg("accept hub west.bulletin.json")
    assert "that plan was cancelled by west" in secagg("status hub")
    refused("submit hub --out results", "was cancelled by west")


def test_status_shows_a_root_and_a_site():
    assert "no plan yet" in secagg("status east")
    agree()
    secagg("org revoke west-root west")
    assert "revoked key" in secagg("status west-root")
    secagg("accept east west.bulletin.json")
    assert all(words in secagg("status east") for words in ("1 revoked", "has begun 0 rounds"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("org init new --name North", "'North' is not a name"),
        ("org init east-root --name other", "is the key of 'east'"),
        ("org init east --name east", "is a party's folder"),
        ("site init east-root --name east --org east.bulletin.json", "holds an organisation's"),
        ("site init east --name other --org east.bulletin.json", "is the key of 'east'"),
        ("site init east --name east --org west.bulletin.json", "belongs to another root"),
        ("site init new --name referee --org east.bulletin.json", "reserved"),
        ("site init new --name new --org east.request.json", "is a request, not a bulletin"),
        ("org enrol east-root east/key.json", "expected a request"),
        ("org enrol east east.request.json", "east is a party's folder"),
        ("org enrol . east.request.json", "holds no root"),
        ("org enrol east-root east.request.json --weight nan", "--weight"),
        ("org renew east-root --days 0", "--days"),
        ("org revoke east-root west", "its members are east"),
        ("plan propose ckks *.bulletin.json --set attack.count=0", "needs a referee"),
        ("plan propose local north.bulletin.json --set attack.count=0", "at least 3"),
        ("accept east missing.json", "cannot read missing.json"),
        ("accept nowhere east.bulletin.json", "there is no folder nowhere"),
        ("accept . east.bulletin.json", "holds no party's key"),
        ("accept east-root east.bulletin.json", "holds an organisation's root"),
        ("plan propose local *.bulletin.json --set data.split=own", 'needs data.name = "table"'),
        ("plan propose tabular *.bulletin.json --set data.split=own", "name a sample"),
        ("plan propose tabular *.bulletin.json --set aggregation.referee=true", "referee = false"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(line, cause):
    refused(line, cause)


def test_a_name_is_not_given_to_a_second_key():
    secagg("site init other --name east --org east.bulletin.json")
    refused("org enrol east-root east.request.json", "revoke that one first")


def test_a_folder_that_lost_a_key_or_is_outside_the_plan_is_refused():
    agree()
    secagg("site init late --name late --org east.bulletin.json")
    refused("accept late *.bulletin.json", "does not name late")
    secagg("org init other-root --name other")
    refused("accept east other.bulletin.json", "other is not in the plan")
    shutil.copy("other-root/bulletin.json", "west-root")
    refused("org renew west-root", "belongs to another root")
    Path("east/key.json").unlink()
    refused("site init east --name east --org east.bulletin.json", "key.json is missing")
    Path("east-root/root-key.json").unlink()
    refused("org init east-root --name east", "root-key.json is missing")


def test_a_plan_is_not_taken_for_a_bulletin():
    agree()
    refused("accept east plan.json", "expected a bulletin, but plan.json is a plan")


def test_the_manuals_config_for_real_data_makes_a_site_read_its_own_file():
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    Path("study.toml").write_text(re.search(r"```toml\n(# study.*?)```", manual, re.DOTALL)[1])
    for name, rows in (("sample.csv", 4), ("east/own.csv", 50)):
        lines = (f"{row},{row / 2},{'ill' if row % 2 else 'well'}" for row in range(rows))
        Path(name).write_text("\n".join(["patient,age,outcome", *lines]))
    secagg("plan propose study.toml *.bulletin.json")
    for name in SITES:
        secagg(f"plan sign {name}-root plan.json --yes")
    secagg("accept east *.bulletin.json")
    Path("east/policy.toml").write_text('data = "own.csv"')
    assert (
        "40 examples" in {check.name: check.finding for check in own_checks(Path("east"))}["data"]
    )


def test_a_root_whose_list_is_full_says_so(monkeypatch):
    monkeypatch.setattr("secagg.enrolment.organisation.MAX_REVOKED", 1)
    secagg("org revoke north-root north")
    refused("org revoke north-root coordinator", "make a new root and plan")
