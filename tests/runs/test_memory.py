"""How many copies of the model a run makes. benchmarks/large_model.py measures real processes."""

import gc
import mmap
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from torch import nn
from torch.utils.data import TensorDataset

from secagg import SecureMod, Task
from secagg.config.schema import Config
from secagg.experiments.runner import run_config
from secagg.runs.loop import run_rounds
from secagg.tensors import pages, parallel
from secagg.training.catalogue import load_trainer
from secagg.transports.flower import records

WIDTH, LAYERS = 512, 24
MODEL_BYTES = 4 * WIDTH**2 * LAYERS
MODULES = weakref.WeakSet()


class Large(Task):
    def model(self):
        layers = (nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        MODULES.add(module := nn.Sequential(*layers, nn.Linear(WIDTH, 1)))
        return module

    def data(self, site, path):
        inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(site))
        return [TensorDataset(inputs, inputs[:, :1] + 3)] * 2


CONFIG = Config.model_validate(
    {
        "engine": "inprocess",
        "sites": 3,
        "rounds": 2,
        "task": {"name": f"{__name__}:Large"},
        "training": {"steps": 1, "batch_size": 4},
        "filter": {"rule": "norm"},
        "aggregation": {"judge": "coordinator"},
    }
)


def in_a_file(array, path):
    path.write_bytes(array.data)
    with path.open("rb") as file:
        array.data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    path.unlink()


def test_the_coordinator_allocates_two_models_and_a_site_none(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "LARGE_BYTES", MODEL_BYTES)
    monkeypatch.setattr(parallel, "_DURING_TRAINING", range(MODEL_BYTES // 4))
    answer, peaks, modules = SecureMod.__call__, {"coordinator": 0, "site": 0}, []

    def watched(mod, message, context, call_next):
        for array in message.content.get(records.MODEL, {}).values():  # as a stream arrives
            in_a_file(array, tmp_path / "stream")
        for thread in threading.enumerate():
            if getattr(thread, "function", None) is parallel._attempt:  # the coordinator's
                thread.join(60)
        before, peak = tracemalloc.get_traced_memory()
        peaks["coordinator"] = max(peaks["coordinator"], peak)
        tracemalloc.reset_peak()
        reply = answer(mod, message, context, call_next)
        peaks["site"] = max(peaks["site"], tracemalloc.get_traced_memory()[1] - before)
        tracemalloc.reset_peak()
        modules.append(len(MODULES))
        return reply

    def traced(job, grid):
        tracemalloc.start()
        try:
            run_rounds(job, grid)
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(SecureMod, "__call__", watched)
    monkeypatch.setattr("secagg_server.app.run_rounds", traced)
    summary = run_config(CONFIG, tmp_path / "out", lambda report: None)
    assert [len(each.accepted) for each in summary.rounds] == [3, 3]
    assert peaks["coordinator"] < 2.7 * MODEL_BYTES
    assert peaks["site"] < 0.75 * MODEL_BYTES
    assert max(modules) == 1  # the one that the sites share here


@pytest.mark.parametrize("lends", [False, True])
def test_a_trained_model_is_a_copy_unless_it_is_lent(lends):
    trainer = load_trainer(CONFIG)
    trainer.lends = lends
    trained = trainer.train(trainer.initial_model(), 0, 1)[0]["0.weight"]
    assert np.shares_memory(trained, trainer.network.module[0].weight.detach().numpy()) == lends


def test_a_trainer_that_is_dropped_frees_its_module_at_once():
    gc.disable()
    try:
        module = weakref.ref(load_trainer(CONFIG).network.module)
        assert module() is None
    finally:
        gc.enable()


def test_a_reply_that_shares_its_tensors_acts_like_any_other():
    reply = RecordDict(records.array_records({"x": np.arange(3.0)}))
    (array,) = reply[records.MODEL].values()
    assert array.data == Array(np.arange(3.0)).data
    assert ArrayRecord(dict(reply[records.MODEL])).to_torch_state_dict()["x"].tolist() == [0, 1, 2]
    array.data = Array(np.ones(3)).data
    assert records.all_tensors(reply)["x"].tolist() == [1, 1, 1]
