"""The sparse graph of a large cohort, and the test that keeps an accepted set connected."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secagg.errors import PeerError
from secagg.protocol import graph
from tests.simulator import SEEDED_SCHEMES, Simulator

pytestmark = [
    pytest.mark.usefixtures("seeded_scheme"),
    pytest.mark.parametrize("seeded_scheme", SEEDED_SCHEMES, indirect=True),
]


def is_connected(edges, sites):
    reached, fresh = set(), list(sites)[:1]
    while fresh:
        reached.add(site := fresh.pop())
        fresh += [other for other in edges[site] if other in sites - reached]
    return reached == sites


@given(st.lists(st.integers(0, 9), min_size=28, max_size=28), st.integers(2, 8), st.integers(0, 2))
def test_a_graph_that_passes_stays_connected_without_any_colluders(draws, density, colluders):
    pairs = [
        p for p, d in zip(itertools.combinations("abcdefgh", 2), draws, strict=True) if d < density
    ]
    edges = {a: [b for b in "abcdefgh" if tuple(sorted((a, b))) in pairs] for a in "abcdefgh"}
    kept = set(edges) - set(graph.stranded(edges, colluders))
    for gone in itertools.combinations(kept, min(colluders, len(kept))):
        assert is_connected(edges, kept - set(gone))


def test_neighbours_grow_with_the_logarithm_and_survive_many_dropouts():
    assert [graph.reach(sites, 1) for sites in (20, 33, 34, 200, 1000)] == [None, None, 8, 10, 12]
    names, rng = [f"site-{index}" for index in range(200)], np.random.default_rng(0)
    for trial in range(50):
        ring, left = graph.harary(bytes([trial]), names, 10), set(rng.permutation(names)[:140])
        assert graph.stranded({site: sorted(ring[site] & left) for site in sorted(left)}, 1) == []


@pytest.fixture
def sparse(monkeypatch):
    """Enrolling enough sites for the real threshold would take seconds."""
    monkeypatch.setattr(graph, "reach", lambda sites, colluders: 3)
    return Simulator(12)


def test_a_sparse_round_recovers_from_dropouts_before_and_after_the_verdict(sparse):
    outcome = sparse.drop(11, "upload").drop(0, "unmask").begin().finish()
    assert outcome.average.change["x"][0] == pytest.approx(6)
    assert {len(said.commitments) for said in sparse.replies("upload").values()} == {7}


def test_no_site_confirms_a_set_that_one_colluder_could_cut_in_two(sparse):
    terms = sparse.begin().run_until("confirm").ledger.terms
    ring = sorted(terms.cohort, key=lambda site: graph.derivations.ring_place(terms.context, site))
    accepted = terms.plan.ordered([*ring[0:3], ring[4], *ring[6:9]])
    with pytest.raises(PeerError, match="too few of the others"):
        sparse.ask(ring[0], sparse.forge(ring[0], accepted=accepted))
