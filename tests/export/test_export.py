"""An exported model predicts as secagg does, where secagg is not."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from secagg import SecAggError
from tests.commands import secagg
from tests.export import tasks

MANUAL = Path(__file__).parents[2] / "docs/export.md"
QUICK = 'engine = "inprocess"\nrounds = 1\nsites = 3\nfilter.rule = "none"\n'
TABLE = 'data = {name = "table", path = "new.csv", label = "%s", drop = ["%s"]}\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")


def train(settings="", task=None, **options):
    if task:
        settings += f'task.name = "{tasks.__name__}:{task}"\n'
        settings += "".join(f'task.options.{key} = "{value}"\n' for key, value in options.items())
    Path("run.toml").write_text(QUICK + settings)
    secagg("run run.toml --out run")


def write_table():
    rng, rows = np.random.default_rng(0), 90
    table = pd.DataFrame(
        {
            "stamp": 1.7e9 + rng.normal(size=rows).round(3),  # too large for float32 to tell apart
            "age": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(60, 9, rows).round()),
            "ward": rng.choice(["East", "None", "west", ""], rows),
            "smoker": rng.choice(["no", "yes"], rows),
            "outcome": rng.choice(["home", "stay", "transfer"], rows),
            "days": rng.normal(5, 2, rows).round(2),
        }
    )
    table.to_csv("new.csv", index=False)


def predicted():
    secagg("predict run new.csv --config run.toml")
    return pd.read_csv("new-predictions.csv").filter(regex=r"^p\(|predicted days").to_numpy()


@pytest.mark.long
def test_the_manuals_programs_predict_as_secagg_does_without_it():
    write_table()
    train(TABLE % ("outcome", "days"), "FrozenBody")
    secagg("export run --format onnx --out model.onnx --config run.toml")
    secagg("export run --format torch --out model.pt2 --config run.toml")
    onnx, program, _ = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    script = [
        "import sys, numpy; sys.modules['secagg'] = sys.modules['tests'] = None",
        f"{onnx}\nnumpy.save('onnx', probabilities)",
        f"{program}\nnumpy.save('torch', probabilities.numpy())",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(script)], check=True)
    wanted = predicted()
    for name in ("onnx", "torch"):
        np.testing.assert_allclose(np.load(f"{name}.npy"), wanted, rtol=0, atol=1e-5)

    assert tasks.__file__.encode() not in Path("model.onnx").read_bytes()
    rows = {"numbers": np.zeros((2, 2)), "categories": [["no", "east"], ["no", "south"]]}
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, rows)
    assert np.isnan(found).all(axis=1).tolist() == [False, True]


def test_a_predicted_number_is_in_its_labels_units_for_one_row_too():
    write_table()
    pd.read_csv("new.csv").drop(columns=["ward", "smoker"]).to_csv("new.csv", index=False)
    train(TABLE % ("days", "outcome"))
    secagg("export run --format torch --out model.pt2")
    numbers = torch.tensor(pd.read_csv("new.csv")[["age", "stamp"]].to_numpy())
    model, wanted = torch.export.load("model.pt2").module(), predicted()[:, 0]
    for rows in (1, 90):
        found = model({"numbers": numbers[:rows]})
        np.testing.assert_allclose(found, wanted[:rows], rtol=0, atol=1e-5)


def test_the_shipped_image_network_needs_no_config():
    train("model.hidden = [5]\n")
    secagg("export run --format torch --out model.pt2")
    state, images = load_file("run/model.safetensors"), torch.rand(4, 1, 8, 8)
    hidden = (images.flatten(1) @ state["1.weight"].T + state["1.bias"]).relu()
    wanted = hidden @ state["3.weight"].T + state["3.bias"]
    torch.testing.assert_close(torch.export.load("model.pt2").module()(images), wanted)


def test_a_model_on_its_own_data_takes_other_sizes_and_holds_none_of_that_data():
    train(task="Pixels")
    secagg("export run --format torch --out model.pt2 --config run.toml")
    (network := tasks.Pixels().model()).load_state_dict(load_file("run/model.safetensors"))
    inputs = {"scan": torch.randn(2, 1, 9, 11), "level": torch.ones(2)}
    wanted = tasks.Pixels().call_model(network, inputs)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(inputs), wanted)
    with zipfile.ZipFile("model.pt2") as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert np.float32(tasks.MARK).tobytes() not in everything
    assert tasks.__file__.encode() not in everything


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [("random", "gives another output than secagg"), ("branch", "cannot be exported as torch")],
)
def test_a_model_that_no_graph_reproduces_leaves_no_file(flaw, cause):
    train(task="Pixels", flaw=flaw)
    with pytest.raises(SecAggError, match=cause):
        secagg("export run --format torch --out out/model.pt2 --config run.toml")
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("base", ["saved", ""])
def test_lora_gives_a_folder_that_peft_loads_with_the_base_if_that_is_nowhere_else(base):
    from peft import PeftConfig, PeftModel
    from transformers import GPT2LMHeadModel

    tasks.tiny_gpt2().save_pretrained("saved")
    train("training.learning_rate = 0.5\n", "Lora", base=base)
    secagg("export run --format torch --out adapter --config run.toml")
    assert Path("adapter/base").exists() != bool(base)
    torch.manual_seed(0)
    task, tokens = tasks.Lora(base), torch.arange(10)[None]
    untrained = task.call_model(network := task.model().eval(), tokens)
    network.load_state_dict(load_file("run/model.safetensors"), strict=False)
    named = PeftConfig.from_pretrained("adapter").base_model_name_or_path
    loaded = PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained(named), "adapter")
    found = task.call_model(loaded, tokens)
    torch.testing.assert_close(found, task.call_model(network, tokens), rtol=0, atol=1e-5)
    assert (found - untrained).abs().max() > 1e-2


def test_what_is_missing_is_named(monkeypatch):
    train(task="Pixels")
    with pytest.raises(SecAggError, match="give its --config"):
        secagg("export run --format torch --out model.pt2")
    with pytest.raises(SecAggError, match=r"run\.toml already exists"):
        secagg("export run --format torch --out run.toml --config run.toml")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SecAggError, match=r"needs onnxscript: pip install 'secagg\[export\]'"):
        secagg("export run --format onnx --out model.onnx --config run.toml")


@pytest.mark.parametrize(
    ("label", "drop", "width", "cause"),
    [
        ("smoker", "days", 1, "a logit for each of the 2 classes"),
        ("smoker", "days", 0, "a logit for each of the 2 classes"),
        ("days", "outcome", 2, "one number for each row"),
    ],
)
def test_outputs_that_are_no_predictions_are_not_passed_off_as_such(label, drop, width, cause):
    write_table()
    train(TABLE % (label, drop) + 'baseline = "pooled"\n', "OwnOutputs", width=width)
    for command in ("export run --format torch --out model.pt2", "predict run new.csv"):
        with pytest.raises(SecAggError, match=cause):
            secagg(f"{command} --config run.toml")
