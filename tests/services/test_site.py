"""What stops a site from starting: its token, its data, and code that it has not pinned."""

import re
import sys
import time
from pathlib import Path

import pytest

from secagg import SecAggError
from secagg.enrolment import code_pins
from secagg.protocol.policy import Policy
from secagg.services.preflight import open_site, own_checks
from tests.commands import agree, enrol_everyone, secagg

START = "site start east --coordinator 127.0.0.1:1"
SIDE_EFFECT = "open('ran', 'w').close()\ndef anything(first): pass\n"


@pytest.fixture(autouse=True)
def enrolled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setenv("PYTHONPATH", "")
    enrol_everyone()
    yield
    code_pins._package_hash.cache_clear()
    sys.modules.pop("theirs", None)


def findings():
    return {check.name: check for check in own_checks(Path("east"))}


def test_an_expired_token_is_named():
    agree()
    secagg("org renew east-root --days 0.00003")
    secagg("accept east east.bulletin.json")
    time.sleep(2.6)
    with pytest.raises(SecAggError, match=r"its token has expired .*`secagg org renew`"):
        secagg(START)


@pytest.mark.parametrize("key", ["attack.name", "filter.rule"])
def test_code_that_a_plan_names_runs_only_while_the_policy_pins_it(key):
    Path("theirs.py").write_text(SIDE_EFFECT)
    agree(f"--set attack.count=1 --set {key}=theirs:anything")
    Path("ran").unlink(missing_ok=True)
    sys.modules.pop("theirs", None)
    with pytest.raises(
        SecAggError, match="runs theirs:anything, and the policy does not pin it"
    ) as caught:
        secagg(START)
    assert not Path("ran").exists()
    Path("east/policy.toml").write_text(re.search(r"code = \S+", str(caught.value))[0])
    assert findings()["code"].passed
    Path("theirs.py").write_text(f"{SIDE_EFFECT}# changed")
    code_pins._package_hash.cache_clear()  # as in a new process
    assert "the code has changed" in findings()["code"].finding
    Path("east/policy.toml").write_text('code = ["theirs:anything"]')
    assert findings()["code"].passed


def test_pinning_secagg_does_not_pin_whatever_can_be_reached_through_it():
    pinned = Policy(code=[code_pins.code_hash([])])
    with pytest.raises(SecAggError, match="does not pin it"):
        code_pins.require_pinned(["secagg.runs.lifecycle:shutil.copyfile"], pinned)


def test_code_that_is_not_here_has_no_hash():
    with pytest.raises(SecAggError, match="absent, whose source is not here"):
        code_pins.code_hash(["absent:rule"])


def test_whoever_judges_runs_no_rule_that_it_has_not_pinned():
    Path("theirs.py").write_text(SIDE_EFFECT)
    secagg("org init judge-root --name judge")
    secagg("referee init judge --org judge.bulletin.json")
    secagg("org enrol judge-root referee.request.json")
    settings = "--set filter.rule=theirs:anything --set aggregation.referee=true"
    secagg(f"plan propose local *.bulletin.json --set attack.count=0 {settings}")
    assert "will RUN" in secagg("plan sign judge-root plan.json --yes")
    agree(settings)
    secagg("accept judge *.bulletin.json")
    for command in ("submit hub --referee 127.0.0.1:1", "referee serve judge --listen 192.0.2.1:1"):
        with pytest.raises(SecAggError, match="runs theirs:anything, and the policy does not pin"):
            secagg(command)


def test_a_plan_for_shared_data_never_reads_a_sites_own():
    agree()
    Path("east/policy.toml").write_text('data = "scans"')
    assert open_site(Path("east"))[1].data.path is None


def test_only_its_policy_says_where_a_sites_data_is(fashion_mnist):
    agree(f"--set data.name=fashion-mnist --set data.split=own --set data.path={fashion_mnist}")
    assert str(fashion_mnist) not in Path("plan.json").read_text()
    with pytest.raises(SecAggError, match='put data = "PATH" in east/policy'):
        findings()
    Path("east/policy.toml").write_text('data = "scans"')
    assert re.match(
        r"data in policy.toml: there is no folder \S+/east/scans", findings()["data"].finding
    )
    Path("east/scans").symlink_to(fashion_mnist)
    assert findings()["data"].finding == "60,000 examples"
