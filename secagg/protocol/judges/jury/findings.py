"""What the coordinator makes of the jurors' answers: the inner products, and who is at fault."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secagg.crypto import field
from secagg.crypto.field import Elements
from secagg.crypto.shared_vectors import decode, entries
from secagg.filters.observation import Floats
from secagg.protocol.judges.jury.trial import Trial
from secagg.protocol.judges.verdict import Measurements
from secagg.protocol.terms import Terms
from secagg.tensors import sketch

Integers = NDArray[np.object_]  # Python's, which do not overflow
_MOST_DOUBTED = 10  # different complaints; each one more doubles the search


@dataclass(frozen=True)
class Agreement:
    """What enough jurors' shares agree on, and the jurors whose shares say otherwise."""

    values: list[int]
    jurors: tuple[str, ...]
    liars: tuple[str, ...]
    is_sure: bool  # whether no t jurors could have skewed it, or made an honest one seem to lie


def agreement(
    trial: Trial, shares: Mapping[str, Elements], degree: int, needed: int
) -> Agreement | None:
    seats = {juror: trial.seat(juror) for juror in shares}
    decoded = decode({seats[juror]: shares[juror] for juror in shares}, degree, needed)
    if decoded is None:
        return None
    jurors = tuple(juror for juror in shares if seats[juror] in decoded.agreeing)
    is_sure = len(jurors) > 3 * trial.degree
    liars = tuple(juror for juror in shares if is_sure and juror not in jurors)
    return Agreement(decoded.values, jurors, liars, is_sure)


def agreed_products(
    trial: Trial,
    dealers: Sequence[str],
    held: Mapping[str, Sequence[str]],
    answers: Mapping[str, bytes],
) -> tuple[list[str], Agreement | None]:
    """Return the dealers that can be judged, and the products of their sketches.

    `held` has every juror that replied, and `answers` those whose lock opened. A juror counts only
    if it holds all those dealers' shares, so that the same jurors can later give their sum.
    """
    # To count only those with a share would let a dealer withhold until its own answer decides.
    needed = min(3 * trial.degree + 1, len(held))
    lacks = {juror: frozenset(dealers).difference(held[juror]) for juror in answers}
    for left_out in _fewest_first(lacks.values()):
        # Or hostile sites could be left alone with the model.
        if 2 * len(left_out) >= len(dealers):
            break
        kept = [dealer for dealer in dealers if dealer not in left_out]
        if len(holders := [juror for juror in answers if lacks[juror] <= left_out]) < needed:
            continue
        rows = {juror: field.from_bytes(answers[juror], trial.case.groups, -1) for juror in holders}
        shares = {juror: _among(kept, held[juror], own) for juror, own in rows.items()}
        if agreed := agreement(trial, shares, 2 * trial.degree, needed):
            return kept, agreed
    return [], None


def _fewest_first(lacks: Iterable[frozenset[str]]) -> list[frozenset[str]]:
    """Return the sets of dealers without which some more of the jurors would lack nothing.

    If a juror lacks a share, it or the dealer is hostile, and nobody else can tell which. One of
    these sets satisfies just the honest jurors, and has only hostile dealers. So the first that
    gives agreement is no larger, unless the jurors lack too many different sets to try them all.
    """
    distinct = sorted(set(lacks) - {frozenset()}, key=len, reverse=True)
    options = {frozenset[str]().union(*distinct[_MOST_DOUBTED:])}
    for lacked in distinct[:_MOST_DOUBTED]:
        options |= {each | lacked for each in options}
    return sorted(options, key=lambda each: (len(each), secrets.token_bytes(8)))


def _among(dealers: Sequence[str], held: Sequence[str], answer: Elements) -> Elements:
    """Return a juror's entries for some of the dealers that it holds, group after group."""
    wanted = set(dealers)
    chosen = np.array([*(dealer in wanted for dealer in held), True])
    rows, columns = entries(len(held))
    return np.concatenate(answer[:, chosen[rows] & chosen[columns]])


def _most_involved(pairs: Iterable[Collection[str]]) -> set[str]:
    counts = Counter(site for pair in pairs for site in set(pair))
    most = max(counts.values())
    return {site for site, count in counts.items() if count == most}


class Products(Measurements):
    """The exact inner products of the dealers' sketches and the trend's, as the jury gave them."""

    def __init__(
        self,
        terms: Terms,
        dealers: Sequence[str],
        values: Sequence[int],
        trends: Sequence[tuple[bytes, float]],
    ) -> None:
        super().__init__(terms, dealers)
        self._places = {site: place for place, site in enumerate(dealers)}
        self._trend_scales = [scale for _, scale in trends]
        rows, columns = entries(len(dealers))
        self._exact: Integers = np.empty((len(trends), len(dealers) + 1, len(dealers) + 1), object)
        given = np.array(values, object).reshape(len(trends), -1)
        self._exact[:, rows, columns] = self._exact[:, columns, rows] = given
        self._exact[:, -1, -1] = [sketch.counted_square(sketch.from_bytes(t)) for t, _ in trends]

    def length(self, site: str, group: int) -> float:
        place = self._places[site]
        return math.sqrt(max(self._exact[group, place, place], 0) / sketch.REPETITIONS)

    def gram(self, sites: Sequence[str], group: int) -> Floats:
        factors = [*(self.terms.factor(site, group) for site in sites), self._trend_scales[group]]
        products = self._part(sites)[group].astype(float) / sketch.REPETITIONS
        scaled = products / factors / np.array(factors)[:, None]
        return np.asarray(np.triu(scaled) + np.triu(scaled, 1).T)

    def squares_of_sum(self, sites: Sequence[str]) -> list[int]:
        """Return what `counted_square` must give for each group of the sum of their sketches."""
        return [int(each[:-1, :-1].sum()) for each in self._part(sites)]

    def impossible(self) -> set[str]:
        """Return the sites to leave out, so that true vectors could have the others' products.

        Huge numbers can have squares that wrap round to a small length. Their products with other
        sketches then break Cauchy and Schwarz's inequality. An honest site can be among these.
        """
        sites = [site for site in self.sites if not self.is_too_long(site)]
        exact = self._part(sites)
        squares = exact.diagonal(axis1=1, axis2=2)
        broken = (exact * exact > squares[:, :, None] * squares[:, None]).any(axis=0)
        alone = broken[-1] | (squares < 0).any(axis=0)
        found = {site for site, wrong in zip(sites, alone, strict=False) if wrong}
        pairs = [(sites[a], sites[b]) for a, b in np.argwhere(np.triu(broken[:-1, :-1]))]
        while pairs := [pair for pair in pairs if found.isdisjoint(pair)]:
            found |= _most_involved(pairs)
        return found

    def _part(self, sites: Sequence[str]) -> Integers:
        places = [*(self._places[site] for site in sites), -1]
        return self._exact[:, places][:, :, places]
