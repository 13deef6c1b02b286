"""Import strings that a released config or a signed plan may hold still name the same code."""

import pytest

from secagg.config.schema import Config
from secagg.experiments.runner import run_config


def model_of(out, task, attack):
    config = Config(
        engine="inprocess",
        sites=4,
        rounds=1,
        training={"steps": 1},
        filter={"rule": "none"},
        task={"name": task},
        attack={"count": 1, **attack},
    )
    summary = run_config(config, out, print)
    assert len(summary.rounds[0].accepted) == 4
    return (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("released", "name", "options"),
    [
        ("secagg_clients.attacks:scale", "scale", {"factor": -3}),
        ("secagg_clients.adaptive:on_off", "on-off", {"period": 1}),
    ],
)
def test_the_task_and_an_attack_run_under_their_released_names(tmp_path, released, name, options):
    task = "secagg_clients.task:Task"
    old = model_of(tmp_path / "old", task, {"name": released, "options": options})
    assert old == model_of(tmp_path / "new", task, {"name": name, "options": options})
