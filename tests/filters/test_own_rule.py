"""A user's rule, named by an import string."""

import re
import sys

import numpy as np
import pytest

from secagg import InMemoryFederation
from secagg.errors import ConfigError

RULES = """
from secagg import Observation, Ruling

def second_offence(seen: Observation, *, limit: float = 10.0) -> Ruling:
    long = [site for site, length in zip(seen.sites, seen.lengths) if length > limit]
    again = {site: "long twice" for site in long if site in seen.memory}
    return Ruling(again, {**seen.memory, **dict.fromkeys(long, 1.0)})

def raises(seen):
    return 1 / 0

def returns_a_list(seen):
    return ["site-0"]

def names_a_stranger(seen):
    return Ruling({"site-77": "unknown"})

def remembers_nan(seen):
    return Ruling({}, {"x": float("nan")})

def needs_an_option(seen, *, limit):
    return Ruling()
"""
UPDATES = [np.ones(3000)] * 3 + [np.full(3000, 3.0)]


@pytest.fixture(autouse=True)
def own_rules(tmp_path, monkeypatch):
    (tmp_path / "own_rules.py").write_text(RULES)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_rules", None)


def test_it_gets_its_options_and_its_memory():
    rule = {"rule": "own_rules:second_offence", "options": {"limit": 100}}
    federation = InMemoryFederation(4, filter=rule)
    assert [federation.aggregate(UPDATES).excluded for _ in range(2)] == [{}, {3: "long twice"}]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("raises", "ZeroDivisionError"),
        ("returns_a_list", "did not give a Ruling"),
        ("names_a_stranger", "a site that it was not shown"),
        ("remembers_nan", "NaN or infinity in its memory"),
    ],
)
def test_a_faulty_rule_opens_nothing(rule, cause):
    federation = InMemoryFederation(4, filter=f"own_rules:{rule}")
    with pytest.raises(ConfigError, match=f"filter.rule: own_rules:{rule} .*{cause}"):
        federation.aggregate(UPDATES)


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("own_rules:second_offence", {"limits": 1}, "filter.options.limits: unknown key"),
        ("own_rules:second_offence", {"limit": "far"}, "filter.options.limit:"),
        ("own_rules:needs_an_option", {}, "needs a value for it"),
        ("own_rules:missing", {}, "filter.rule: cannot import own_rules:missing"),
        ("own_rules:__name__", {}, "is not a function"),
        ("krum", {}, "choose from none, auto, histograms, norm, multi-krum, foolsgold"),
        ("norm", {"limit": 0.5}, "filter.options.limit:"),
    ],
)
def test_a_mistake_is_refused_before_any_round(rule, options, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        InMemoryFederation(4, filter={"rule": rule, "options": options})
