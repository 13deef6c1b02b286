"""What a site is told of its own data, in its log and its folder. None of it leaves the site."""

import csv
from dataclasses import astuple, fields
from pathlib import Path

from secagg.data.comparison import Difference
from secagg.errors import logger, printable
from secagg.storage.disk import write_private
from secagg.storage.party_folder import read_party_key
from secagg.storage.spreadsheet import csv_bytes
from secagg.training.trainer import SummingTrainer, Trainer

COMPARISON = "comparison.csv"


def tell_site(folder: Path, trainer: Trainer, site: int) -> None:
    """Warn of empty columns and, if the census shows the others' data, of those far from it."""
    warnings = trainer.data_warnings(site)
    if isinstance(trainer, SummingTrainer):
        found = trainer.compare(site)
        header = [*(field.name for field in fields(Difference)), "warning"]
        rows = ([*astuple(each), each.warning] for each in found)
        write_private(folder / COMPARISON, csv_bytes(header, rows))
        warnings += warnings_in(folder / COMPARISON)
    for warning in warnings:
        logger.warning(
            "secagg: at %s, %s", read_party_key(folder)[0], warning, extra={"event": "data"}
        )


def warnings_in(comparison: Path) -> list[str]:
    with comparison.open(encoding="utf-8-sig", newline="") as file:
        return [printable(row["warning"]) for row in csv.DictReader(file) if row["warning"]]
