"""Quantiles and bins come from counts alone, whatever the column's unit."""

import numpy as np
import pytest

from secagg.data.census import Statistics
from secagg.data.quantiles import Quantiles, binned
from secagg.errors import PeerError

SHARES = (0.05, 0.5, 0.95)
_RNG = np.random.default_rng(0)
COLUMNS = {
    "normal": _RNG.normal(size=3000),
    "time stamps": 1.7e9 + _RNG.normal(0, 40, 3000).round(2),
    "tiny": _RNG.normal(0, 1e-14, 3000),
    "huge": _RNG.normal(3e19, 1e19, 3000),
    "heavy tails": _RNG.standard_cauchy(3000) ** 3,
    "mostly zero": _RNG.exponential(500, 3000).round() * (_RNG.random(3000) < 0.1),
    "constant": np.full(3000, 7.3),
}


def census_of(values, passes=6, at_most=6):
    census, known = Quantiles(1, [], 0, SHARES, 32, 10, passes), Statistics()
    while what := census.next_pass(known):
        assert known.passes < at_most
        parts = (census.part(own[None], own, known) for own in np.split(values, [10, 900]))
        total = {"counts": sum(part["counts"] for part in parts)}
        assert census.fault(what, total, known, len(values)) is None
        known = census.after(what, total, known)
    census.require_bins(known)
    return known


@pytest.mark.parametrize("values", COLUMNS.values(), ids=COLUMNS)
def test_quantiles_are_within_one_percentile_and_bins_are_even(values):
    known = census_of(values)
    for share, found in zip(SHARES, known.quantiles[0], strict=True):
        assert np.quantile(values, share - 0.01) <= found <= np.quantile(values, share + 0.01)
    sizes = np.bincount(np.searchsorted(known.bins[0].cuts, values))
    largest_tie = np.unique(values, return_counts=True)[1].max()
    assert sizes.min() >= 10 and sizes.max() <= largest_tie + 2 * len(values) / 32
    assert len(sizes) > 15 or largest_tie == len(values)


def test_each_of_a_few_values_gets_its_own_bin():
    values = _RNG.choice([np.nan, 0, 0.5, 3], 3000)
    bins = census_of(values, 3).bins
    assert binned(np.array([[np.nan, 0, 0.5, 3, 1e300]]), bins, 1).tolist() == [[0, 1, 2, 3, 3]]


def test_sites_are_told_nothing_of_a_column_with_a_few_values():
    known = census_of(np.r_[[61.5, 72.25, 80.125], np.full(2997, np.nan)], 2, at_most=1)
    assert (known.quantiles, known.bins[0].cuts, known.bins[0].shares) == ([[]], [], [1, 0])


@pytest.mark.parametrize(
    ("place", "added", "cause"), [(0, 1, "declares 5"), (3, -1, "no table"), (3, 1, "no table")]
)
def test_counts_that_no_table_has_are_noticed(place, added, cause):
    census = Quantiles(1, [], 0, SHARES, 32, 10, 3)
    total = census.part(np.ones((1, 5)), np.zeros(5), Statistics())
    total["counts"][place] += added
    assert cause in census.fault("", total, Statistics(), 5)


@pytest.mark.parametrize("spans", [[[(0, 1, 1)] * 301], [[(0, 1, 1000)] * 3], [[], []]])
def test_a_site_counts_on_no_longer_a_ruler_than_the_census_needs(spans):
    with pytest.raises(PeerError, match="do not fit the plan"):
        Quantiles(1, [], 0, SHARES, 32, 10, 3).blank("", Statistics(spans=spans))
