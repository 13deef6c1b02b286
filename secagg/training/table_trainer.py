"""What the trainers of trees and of statistics share: a table's raw columns, and their census."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from secagg.config.data import schema_of
from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.comparison import Difference, differences
from secagg.data.quantiles import Quantiles
from secagg.data.table_source import Rows, site_rows
from secagg.data.tables.reader import Table
from secagg.errors import Declined
from secagg.tensors.layout import Array, Tensors
from secagg.training.trainer import SummingTrainer


class TableTrainer(SummingTrainer):
    """Its columns are the numbers and then the categories. The label is the last of its kind."""

    census: Quantiles

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.schema = schema = schema_of(config.data)
        self.classes = len(schema.classes or ())
        self.numbers = schema.numbers + [schema.label] * (not self.classes)
        self.categories = schema.categories | (
            {schema.label: schema.classes} if schema.classes else {}
        )
        self._rows = cache(partial(site_rows, config))

    def rows(self, site: int) -> Rows:
        """Return the rows that the site puts into sums."""
        return self._rows(site)[0]

    def weight(self, site: int) -> int:
        return len(self.rows(site))

    def empty_columns(self, site: int) -> Sequence[str]:
        return self.rows(site).empty_columns()

    def inputs_of(self, table: Table, rows: Array) -> Array:
        """Return the features as they were read, with NaN for no value."""
        codes = table.codes[rows]
        return np.hstack([table.numbers[rows], np.where(codes < 0, np.nan, codes)])

    def columns(self, rows: Rows) -> Array:
        """Return the features and the label, with a row for each column."""
        features = self.inputs_of(rows.table, rows.rows).T
        return np.insert(features, self.label_place, rows.labels(), axis=0)

    @property
    def label_place(self) -> int:
        return len(self.schema.columns) if self.classes else len(self.numbers) - 1

    def tally(self, what: str, model: Tensors, site: int) -> Tensors:
        if what not in self.census.passes:
            raise Declined("the plan has no such tally")
        rows = self.rows(site)
        return self.census.part(self.columns(rows), rows.labels(), self.statistics)

    def compare(self, site: int) -> Sequence[Difference]:
        names, columns = [*self.numbers, *self.categories], self.columns(self.rows(site))
        return differences(names, columns, self.census.medians(self.statistics), self.statistics)

    def _take_up(self, statistics: Statistics) -> None:
        if self.census.next_pass(statistics) is None:
            self.census.require_bins(statistics)
        self.statistics = statistics
