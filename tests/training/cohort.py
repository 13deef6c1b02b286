"""A table with gaps, categories and an interaction, and ways to sum over it with no protocol."""

import json

import numpy as np
import pandas as pd

from secagg.config.loading import find_config, load_config
from secagg.experiments.runner import run_config
from secagg.training.catalogue import load_trainer, resolved

LABELS = ("outcome", "grade", "stay")


def cohort(rows=1500):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 12, rows).round(),
            "admitted": (1.7e9 + rng.normal(0, 4e6, rows)).round(2),
            "marker": rng.lognormal(-12, 2, rows),
            "visits": rng.poisson(1, rows),
            "ward": rng.choice(["east", "north", "south", "west"], rows),
            "smoker": rng.choice(["no", "yes"], rows),
        }
    )
    untested = rng.random(rows) < 0.3
    risk = (frame.age > 55) * frame.ward.isin(["east", "south"]) * 2 + untested
    risk += 0.4 * frame.visits + rng.normal(0, 0.6, rows)
    frame.loc[untested, "marker"] = frame.loc[::23, "smoker"] = None
    grade = np.array(["a", "b", "c"])[np.digitize(risk, [0.8, 2])]
    outcome = np.where(risk > 1.6, "relapse", "none")
    return frame.assign(outcome=outcome, grade=grade, stay=(20 + 5 * risk).round(2))


def config(kind, *overrides, label="outcome"):
    drop = json.dumps([each for each in LABELS if each != label])
    table = ["data.path=cohort.csv", f"data.label={label}", f"data.drop={drop}"]
    usual = [f"model.kind={kind}", "engine=inprocess", "rounds=3", "sites=3"]
    return resolved(load_config(find_config("tabular"), [*usual, *table, *overrides]))


def run(settings, out, resume=False):
    return run_config(settings, out, lambda report: None, resume=resume)


def summed(trainer, what, model):
    parts = [trainer.tally(what, model, site) for site in range(trainer.config.sites)]
    return {name: sum(part[name] for part in parts) for name in parts[0]}


def after_census(settings):
    trainer = load_trainer(settings)
    while what := trainer.census.next_pass(trainer.statistics):
        total = summed(trainer, what, trainer.initial_model())
        trainer.statistics = trainer.census.after(what, total, trainer.statistics)
    return trainer
