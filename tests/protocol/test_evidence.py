"""The kinds of evidence that a plan and a policy require, as each peer enforces them itself."""

import pytest

from secagg.enrolment.planning import TOKEN_LIFETIME
from secagg.errors import ConfigError, Declined, PeerError
from secagg.identity.evidence import Evidence
from secagg.identity.tokens import issue_token
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.policy import Policy
from tests.simulator import Simulator


def attest(federation, who, kind):
    plan, key = federation.plan, federation.parties[who].key.public
    token = issue_token(
        federation.roots[who],
        plan.subject(who),
        key,
        plan.audience,
        Evidence(kind, "m"),
        now=federation.now,
        lifetime=TOKEN_LIFETIME,
    )
    federation.change(who, token=token)


def test_the_plan_requires_a_kind_of_one_organisation():
    federation = Simulator(evidence={"site-4": ["tpm"]})
    assert list(federation.enrol().refused) == ["site-4"]
    attest(federation, "site-4", "tpm")
    assert federation.enrol().refused == {}


def test_peers_enforce_the_plan_when_the_coordinator_does_not():
    federation = Simulator(evidence={"site-4": ["tpm"]})
    federation.change(COORDINATOR, plan=federation.plan.replace(evidence={}))
    federation.begin_enrolment().run_until("roster")
    with pytest.raises(PeerError, match=r"listed site-4, but .* the plan takes only tpm"):
        federation.ask(0)


def test_a_policy_can_ask_more_than_the_plan_even_of_the_coordinator():
    federation = Simulator().begin_enrolment()
    federation.change(0, policy=Policy(evidence={COORDINATOR: ["vendor"]}))
    with pytest.raises(PeerError, match="the policy takes only vendor from coordinator"):
        federation.ask(0)


def test_an_emulator_counts_only_where_both_the_plan_and_the_policy_ask_for_it():
    emulated = {"site-4": ["tpm-emulated"]}
    for federation, whose in ((Simulator(), "plan"), (Simulator(evidence=emulated), "policy")):
        attest(federation, "site-4", "tpm-emulated")
        assert f"the {whose} takes only" in federation.enrol().refused["site-4"]
    for who in federation.parties:
        federation.change(who, policy=Policy(evidence=emulated))
    assert federation.enrol().refused == {}


def test_a_misspelt_organisation_does_not_quietly_require_nothing():
    with pytest.raises(ConfigError, match="no organisation 'site4'"):
        Simulator(evidence={"site4": ["tpm"]})
    federation = Simulator().begin_enrolment()
    federation.change(0, policy=Policy(evidence={"site4": ["tpm"]}))
    with pytest.raises(Declined, match="'site4', who is not in the plan"):
        federation.ask(0)
