"""Boosted trees from secure sums, beside scikit-learn's HistGradientBoosting on the pooled rows.

    .venv/bin/python benchmarks/trees.py accuracy|attacks|speed FOLDER [TABLE ...] [--seed N]

Every run is a whole `secagg run` on the `inprocess` engine. The peer trains on the same rows, with
as many rounds and its own defaults, and both are scored on the rows that the sites hold out.
docs/trees.md says where the tables in FOLDER come from.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import ensemble, metrics

from secagg.config.loading import find_config, load_config
from secagg.data.table_source import site_rows
from secagg.experiments.runner import run_config
from secagg.reports.comparison import StoredRun
from secagg.storage.model_file import MODEL, read_model
from secagg.training.catalogue import load_trainer, resolved

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal disease"
WINE = ("data.label=quality", "data.predict=number")
TABLES = {
    "heart": ("heart.csv", "data.label=disease", 'data.drop=["hospital"]'),
    "red-wine": ("winequality-red.csv", *WINE),
    "white-wine": ("winequality-white.csv", *WINE),
    "credit": ("credit_data.csv", "data.label=Status"),
    "churn": ("mlc_churn.csv", "data.label=churn"),
    "jobs": ("hpc_data.csv", "data.label=class"),
    "adult": ("adult.csv", "data.label=loan"),
    "diamonds": ("diamonds.csv", "data.label=price"),
}
SPLITS = {"even": (), "skewed": ("data.split=dirichlet", "data.alpha=0.5")}
BY_HOSPITAL = ("data.split=column", "data.by=hospital", "sites=4")
ATTACKS = {
    "flipped labels": ("attack.name=label-flip",),
    "gradients × 10": ("attack.name=scale", "attack.options.factor=10"),
    "gradients × −10": ("attack.name=scale", "attack.options.factor=-10"),
}


class Bench:
    def __init__(self, folder, scratch, seed, rounds):
        self.folder, self.scratch, self.seed, self.rounds = folder, scratch, seed, rounds

    def config(self, table, *more):
        file, *settings = TABLES[table]
        path = self.joined_hospitals() if table == "heart" else self.folder / file
        usual = ["model.kind=trees", "engine=inprocess", f"rounds={self.rounds}"]
        usual += [f"seed={self.seed}", f"data.path={path}", f"evaluation.every={self.rounds}"]
        return resolved(load_config(find_config("tabular"), [*usual, *settings, *more]))

    def joined_hospitals(self):
        files = {name: self.folder / f"processed.{name}.data" for name in HOSPITALS}
        rows = pd.concat(
            pd.read_csv(file, names=HEART.split(), na_values="?").assign(hospital=name)
            for name, file in files.items()
        )
        rows.assign(disease=rows.disease.clip(0, 1)).to_csv(path := self.scratch / "heart.csv")
        return path

    def run(self, config):
        """Return the run, and its score on every site's held-out rows, in quarantine or not."""
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        run_config(config, out, lambda report: None)
        model, card = read_model(out / MODEL)
        trainer, (inputs, labels) = load_trainer(config), rows_of(config, 1)
        scaling = trainer.statistics.model_validate(card["table"])
        trainer.restore(model, scaling, card["cuts"])
        outputs = trainer.predict(model, [inputs])
        if not trainer.classes:
            outputs = outputs[:, 0] * scaling.scale[0] + scaling.mean[0]
        return StoredRun.read(out), score(labels, outputs)


def rows_of(config, side):
    trainer = load_trainer(config)
    parts = [site_rows(config, site)[side] for site in range(config.sites)]
    inputs = np.vstack([trainer.inputs_of(rows.table, rows.rows) for rows in parts])
    return inputs, np.concatenate([rows.labels() for rows in parts])


def score(labels, outputs):
    if outputs.ndim == 1:
        return metrics.r2_score(labels, outputs)
    return np.mean([metrics.roc_auc_score(labels == c, outputs[:, c]) for c in set(labels)])


def pooled(config):
    """Return the peer's score, and the seconds that it trained for."""
    classes, categories = config.data.classes, load_trainer(config).schema.categories
    kind = "HistGradientBoosting" + ("Classifier" if classes else "Regressor")
    (inputs, labels), (held, truth) = rows_of(config, 0), rows_of(config, 1)
    places = list(range(inputs.shape[1] - len(categories), inputs.shape[1])) or None
    peer = getattr(ensemble, kind)(
        max_iter=config.rounds, early_stopping=False, categorical_features=places
    )
    started = time.perf_counter()
    peer.fit(inputs, labels)
    seconds = time.perf_counter() - started
    return score(truth, (peer.predict_proba if classes else peer.predict)(held)), seconds


def left_out(run, sites):
    return run.verdicts(sites)["excluded"]


def row(*cells):
    shown = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(shown)} |", flush=True)


def accuracy(bench, tables):
    row("Table", "Sites", "Score", "Pooled", "secagg", "Difference", "Left out")
    for table in tables:
        for split, settings in (SPLITS | {"its hospitals": BY_HOSPITAL}).items():
            if split in SPLITS or table == "heart":
                config = bench.config(table, *settings)
                (run, own), (peer, _) = bench.run(config), pooled(config)
                kind = "AUROC" if config.data.classes else "R²"
                row(table, split, kind, peer, own, f"{own - peer:+.3f}", left_out(run, run.sites))


def attacks(bench, tables):
    """A cost is against the same five sites when all are honest, so it includes the lost rows."""
    row("Table", "Sites", "Its share", "Attack", "Cost", "With no filter", "Out", "Honest out")
    for table in tables:
        for split, settings in SPLITS.items():
            config = bench.config(table, *settings, "filter.rule=none")
            clean, weights = bench.run(config)[1], load_trainer(config).weights
            for name, attack in ATTACKS.items():
                hostile = (*settings, *attack, "attack.count=1")
                run, filtered = bench.run(bench.config(table, *hostile))
                plain = bench.run(bench.config(table, *hostile, "filter.rule=none"))[1]
                caught, wronged = left_out(run, run.attackers), left_out(run, run.sites[:-1])
                share = f"{weights[-1] / sum(weights):.0%}"
                row(table, split, share, name, clean - filtered, clean - plain, caught, wronged)


def speed(bench, tables):
    """The rows are drawn from the table again and again, to make as many as are wanted."""
    row("Table", "Rows", "Scored", "Seconds", "Pooled, s", "Ratio", "Trips a tree", "MB a tree")
    for table in tables:
        whole = pd.read_csv(bench.config(table).data.path)
        for rows, every in ((50_000, 1), (50_000, bench.rounds), (500_000, 1)):
            whole.sample(rows * 5 // 4, replace=True, random_state=0).to_csv(
                path := bench.scratch / f"{rows}.csv", index=False
            )
            started = time.perf_counter()
            config = bench.config(table, f"data.path={path}", f"evaluation.every={every}")
            run = bench.run(config)[0]
            seconds, peer = time.perf_counter() - started, pooled(config)[1]
            own = [trip for link in run.links for trip in link.trips if trip.site == run.sites[0]]
            trips = Counter(trip.step for trip in own).total() / bench.rounds
            sent = sum(trip.reply_bytes for trip in own) / bench.rounds / 1e6
            scored = "every round" if every == 1 else "at the end"
            row(table, f"{rows:,}", scored, seconds, peer, f"{seconds / peer:.0f}×", trips, sent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("accuracy", "attacks", "speed"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--seed", type=int, default=1001)
    parser.add_argument("--rounds", type=int, default=100)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given.folder.absolute(), Path(scratch), given.seed, given.rounds)
        globals()[given.mode](bench, given.tables)


if __name__ == "__main__":
    main()
