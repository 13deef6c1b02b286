"""The trainer for statistics. Its one round opens the last sum, and its model is the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from pydantic import JsonValue

from secagg.config.model import STATS, STATS_PASSES, Stats
from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.poisons import Poison
from secagg.data.quantiles import Quantiles
from secagg.data.table_source import Rows
from secagg.errors import ConfigError, PeerError
from secagg.protocol.plan import COORDINATOR, WEIGHT_KEY
from secagg.tensors.layout import Array, Tensors
from secagg.training.stats import sums
from secagg.training.stats.description import SHARES, TENSOR, Bin, Column, Description, Series
from secagg.training.stats.suppression import hidden_in, merged
from secagg.training.table_trainer import TableTrainer
from secagg.training.trainer import Trained, shapes_of

MAX_SERIES = 10_000  # each takes up to 4,000 counts in a pass of the census
_SUMS = "sums"
_COMPARED_BINS = 20
_LARGEST = 2**40  # of a sum, so that adding up what hostile sites gave cannot overflow


class StatsTrainer(TableTrainer):
    """This trainer describes each column over all sites' rows, held-out ones included."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._least = (config.stats or Stats()).min_count
        self._groups = 1 + self.classes
        if (series := len(self.numbers) * self._groups) > MAX_SERIES:
            raise ConfigError(
                f"stats: {len(self.numbers):,} number columns, overall and by class, make "
                f"{series:,} series, and the limit is {MAX_SERIES:,}: leave some out with data.drop"
            )
        sizes = list(map(len, self.categories.values()))
        self.census = Quantiles(
            len(self.numbers),
            sizes,
            self.classes,
            SHARES,
            _COMPARED_BINS,
            self._least,
            STATS_PASSES,
        )

    def rows(self, site: int) -> Rows:
        training, held_out = self._rows(site)
        return replace(training, rows=np.union1d(training.rows, held_out.rows))

    def initial_model(self) -> Tensors:
        return {TENSOR: np.zeros(0, np.uint8)}

    def origin(self, model: Tensors) -> Tensors:
        return {_SUMS: np.zeros(sum(self._widths()) * self._groups)}

    def accept(self, model: Tensors, statistics: Statistics) -> None:
        if shapes_of(model) != shapes_of(self.initial_model()):
            raise PeerError(COORDINATOR, "sent another model than the one in the plan")
        self._take_up(statistics)

    def train(
        self, model: Tensors, site: int, round_: int, poison: Poison | None = None
    ) -> Trained:
        rows, grids = self.rows(site), self._grids()
        columns, labels = self.columns(rows), rows.labels()
        groups = [slice(None), *(labels == label for label in range(self.classes))]
        parts = [self._part(columns[:, own], grids, group) for group, own in enumerate(groups)]
        # With equal weights, whole numbers add up exactly.
        return {_SUMS: np.concatenate(parts).astype(np.float64)}, {WEIGHT_KEY: 1}

    def advanced(self, model: Tensors, total: Tensors) -> Tensors:
        whole = (
            np.rint(total[_SUMS])
            .clip(-_LARGEST, _LARGEST)
            .astype(np.int64)
            .reshape(self._groups, -1)
        )
        rows, *parts = np.split(whole, np.cumsum(self._widths())[:-1], axis=1)
        rows, grids = rows[:, 0].clip(0), self._grids()
        columns = [self._number(at, grid, parts[at], rows) for at, grid in enumerate(grids)]
        for (name, known), counts in zip(self.categories.items(), parts[len(grids) :], strict=True):
            groups = slice(1 if name == self.schema.label else None)
            series = list(self._series(counts[groups].clip(0), rows[groups]))
            columns.append(Column(name=name, categories=known, series=series))
        return Description(
            rows=rows[0],
            census_rows=self.statistics.rows or 0,
            min_count=self._least,
            label=self.schema.label,
            classes=self.schema.classes or [],
            columns=sorted(columns, key=lambda each: (each.name != self.schema.label, each.name)),
        ).as_model()

    def train_pooled(self, model: Tensors, sites: Sequence[int], round_: int) -> Tensors:
        raise ConfigError("baseline: statistics have none")

    def predict(self, model: Tensors, batches: Iterable[Array]) -> Array:
        raise ConfigError("statistics predict nothing")

    def card(self) -> dict[str, JsonValue]:
        return {"kind": STATS}

    def _grids(self) -> list[sums.Grid]:
        if self.census.next_pass(self.statistics):
            raise PeerError(COORDINATOR, "asked for the last sum before the census was done")
        return list(map(sums.Grid.around, self.statistics.quantiles[:: self._groups]))

    def _widths(self) -> list[int]:
        """Return how many values a group of rows has for their number, and then for each column."""
        return [1, *(len(grid) + sums.MOMENTS for grid in self._grids()), *self.census.categories]

    def _quantiles(self, column: int, group: int) -> list[float]:
        return self.statistics.quantiles[column * self._groups + group]

    def _centre(self, column: int, group: int) -> float:
        """Distances are summed from the median, so that a large mean costs no precision."""
        own = self._quantiles(column, group)
        return own[SHARES.index(0.5)] if own else 0.0

    def _part(self, columns: Array, grids: list[sums.Grid], group: int) -> Array:
        numbers = (
            sums.of_numbers(columns[at], grid, self._centre(at, group))
            for at, grid in enumerate(grids)
        )
        return np.concatenate([columns.shape[1:], *numbers, *self.census.of_categories(columns)])

    def _number(self, place: int, grid: sums.Grid, part: Array, rows: Array) -> Column:
        counts, moments = part[:, : len(grid)].clip(0), part[:, len(grid) :]
        # The range of a column with few values would tell of each.
        runs = merged(counts[0], self._least) if counts[0].sum() >= self._least else []
        ends = [None, *grid.edges.tolist(), None]
        in_runs = [counts[:, run].sum(axis=1) for run in runs or [range(len(grid))]]
        series = list(self._series(np.transpose(in_runs), rows))
        for group, own in enumerate(series):
            own.counts = own.counts[: len(runs)]
            if count := own.count:  # with a hidden count, means would give a small class's
                centre, own.quantiles = self._centre(place, group), self._quantiles(place, group)
                own.mean, own.deviation = sums.mean_and_deviation(moments[group], count, centre)
        bins = [Bin(low=ends[run.start], high=ends[run.stop], steps=len(run)) for run in runs]
        return Column(name=self.numbers[place], bins=bins, series=series)

    def _series(self, counts: Array, rows: Array) -> Iterator[Series]:
        """Yield each group's counts as they may be shown."""
        table = np.hstack([counts.sum(axis=1, keepdims=True), counts])
        # A class whose size is hidden is hidden in every column.
        small = hidden_in(rows[None], self._least)[0] if len(rows) > 1 else np.zeros(1, bool)
        shown = np.where(hidden_in(table, self._least, small), None, table).tolist()  # type: ignore[call-overload]
        for (count, *cells), size in zip(shown, rows.tolist(), strict=True):
            missing = None if count is None or size < self._least else 1 - count / size
            yield Series(count=count, missing=missing, counts=cells)
