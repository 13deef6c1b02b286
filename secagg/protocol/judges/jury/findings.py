"""What the coordinator makes of the jurors' answers: the inner products, and who is at fault."""

import math
from collections.abc import Mapping, Sequence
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
) -> Agreement | None:
    """Return the products of the sketches of some dealers, against whom no juror has complained.

    `held` has every juror that replied, and `answers` those whose lock opened.
    """
    rows = {juror: field.from_bytes(own, trial.case.groups, -1) for juror, own in answers.items()}
    shares = {juror: _among(dealers, held[juror], own) for juror, own in rows.items()}
    # To count only those that opened would let a juror spoil locks until its own answer decides.
    return agreement(trial, shares, 2 * trial.degree, min(3 * trial.degree + 1, len(held)))


def _among(dealers: Sequence[str], held: Sequence[str], answer: Elements) -> Elements:
    """Return a juror's entries for some of the dealers that it holds, group after group."""
    wanted = set(dealers)
    chosen = np.array([*(dealer in wanted for dealer in held), True])
    rows, columns = entries(len(held))
    return np.concatenate(answer[:, chosen[rows] & chosen[columns]])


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

    def are_possible(self) -> bool:
        """Return whether they obey Cauchy and Schwarz, as they do unless jurors skewed them."""
        squares = self._exact.diagonal(axis1=1, axis2=2)
        bounds = squares[:, :, None] * squares[:, None]
        return bool((squares >= 0).all() and (self._exact * self._exact <= bounds).all())

    def _part(self, sites: Sequence[str]) -> Integers:
        places = [*(self._places[site] for site in sites), -1]
        return self._exact[:, places][:, :, places]
