"""Parties' and organisations' folders of the first release still open, run and renew."""

from pathlib import Path

import pytest

from secagg import SecAggError, provision
from secagg.engines.local_grid import LocalGrid
from tests.commands import secagg
from tests.released.flower_app import run_a_round

SITES = ("north", "east", "west")
TWENTY_YEARS = 7305


def keys():
    return {path: path.read_bytes() for path in Path().glob("**/*key.*")}


def provisioned_round():
    return run_a_round(LocalGrid, "fed", ["fed"] * 3)


def deployed_round():
    return run_a_round(LocalGrid, "hub", SITES, audit="out")


@pytest.mark.parametrize("name", ["provisioned", "deployment"])
def test_status_and_token_inspect_print_what_they_printed(unpack, name):
    printed = unpack(name)["printed"]
    assert {line: secagg(line) for line in printed} == printed


def test_a_provisioned_folder_that_has_run_a_round_runs_another(unpack):
    unpack("provisioned")
    assert provisioned_round() == pytest.approx(11)
    assert "has begun 2 rounds" in secagg("status fed/sites/site-0")


def test_provisioning_again_renews_an_expired_folder_and_keeps_its_keys(unpack):
    arguments, before = unpack("provisioned", TWENTY_YEARS)["arguments"], keys()
    with pytest.raises(SecAggError, match="expired"):
        provisioned_round()
    provision("fed", **arguments)
    assert provisioned_round() == pytest.approx(11)
    assert before and keys() == before


def test_a_deployment_runs_a_round_that_its_bulletins_vouch_for(unpack):
    unpack("deployment")
    assert deployed_round() == pytest.approx(11)
    trust = " ".join(f"--trust {name}.bulletin.json" for name in SITES)
    assert "3 of 3 sites signed" in secagg(f"audit verify out {trust} --receipts east")


def test_an_expired_deployment_is_renewed_under_the_same_plan(unpack):
    unpack("deployment", TWENTY_YEARS)
    plan = Path("hub/plan.json").read_bytes()
    with pytest.raises(SecAggError, match="expired"):
        secagg("token inspect east")
    for name in SITES:
        secagg(f"org renew {name}-root")
    for folder in ("hub", *SITES):
        secagg(f"accept {folder} *.bulletin.json")
    assert deployed_round() == pytest.approx(11)
    assert Path("hub/plan.json").read_bytes() == plan


def test_a_revoked_key_stays_revoked(unpack):
    unpack("deployment")
    with pytest.raises(SecAggError, match="revoked"):
        secagg("org enrol west-root lost.request.json")


def test_the_same_proposal_gives_the_plan_that_was_signed(unpack):
    unpack("deployment")
    plan = Path("plan.json").read_bytes()
    # It refuses to write over a plan that differs.
    secagg("plan propose local *.bulletin.json --set attack.count=0 --set rounds=2")
    secagg("plan sign east-root plan.json --yes")
    secagg("accept east *.bulletin.json")
    assert Path("east/plan.json").read_bytes() == plan
