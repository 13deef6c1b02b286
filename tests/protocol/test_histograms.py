"""What a site requires before it adds counts of its rows to a sum."""

import numpy as np
import pytest

from secagg.errors import PeerError
from secagg.protocol.policy import Policy
from tests.simulator import Simulator, names


def of_trees(allowed=range(5), **plan):
    federation = Simulator(experiment={"model": {"kind": "trees"}}, **plan)
    for site in allowed:
        federation.change(site, policy=Policy(share_histograms=True))
    return federation


def test_a_site_stays_out_unless_its_policy_allows_histograms():
    federation = of_trees(allowed=range(4))
    assert "share_histograms" in federation.enrol().refused["site-4"]
    assert tuple(federation.begin().finish().weights) == names(0, 1, 2, 3)


def test_a_site_whose_rows_would_count_as_fractions_is_left_out():
    federation = of_trees(rule="norm", weights=[10, 10, 10, 10, 7])
    outcome = federation.begin([np.ones(100)] * 5, weights=[10] * 5).finish()
    assert list(outcome.excluded) == ["site-4"] and "capped at 7" in outcome.excluded["site-4"]


def test_a_site_does_not_round_its_sums_for_the_coordinator():
    federation = of_trees().begin()
    with pytest.raises(PeerError, match="another type"):
        federation.ask(0, federation.forge(0, tensors=(("x", (100,), "float32"),)))
