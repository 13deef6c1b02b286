"""Each example learns under the filter, and with none gives what a plain FedAvg loop gives."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.nn.functional import cross_entropy

from secagg.config.loading import load_config
from secagg.experiments.runner import run_config
from tests.training.plain import fedavg

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A stand-in for distilgpt2 that reads bytes, since tests have no network."""
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    folder, sizes = tmp_path_factory.mktemp("gpt2"), {"n_embd": 32, "n_layer": 2, "n_head": 2}
    ends = {"bos_token_id": 1, "eos_token_id": 1}
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=259, n_positions=32, initializer_range=0.1, **sizes, **ends)
    GPT2LMHeadModel(config).save_pretrained(folder)
    ByT5Tokenizer(extra_ids=0).save_pretrained(folder)
    return folder


@pytest.fixture
def example(request, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")

    def load(name, *overrides):
        if name == "lora":
            overrides += (f"task.options.base={request.getfixturevalue('tiny_gpt2')}",)
        return load_config(EXAMPLES / f"{name}.toml", ["engine=inprocess", *overrides])

    return load


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("segmentation", lambda first, last: last["dice"] > 0.7 > first["dice"]),
        ("survival", lambda first, last: last["concordance"] > max(0.74, first["concordance"])),
        ("lora", lambda first, last: last["perplexity"] < 0.8 * first["perplexity"]),
    ],
)
@pytest.mark.long
def test_it_learns_under_the_filter_with_nobody_left_out(example, tmp_path, name, learned):
    config = example(name, "rounds=3")
    rounds = run_config(config, tmp_path, print).rounds
    assert (config.aggregation.scheme, config.filter.rule) == ("mask", "auto")
    assert [len(each.accepted) for each in rounds] == [config.sites] * 3
    assert learned(rounds[0].metrics, rounds[-1].metrics)


def cox(model, inputs, targets):
    risk, (time, event) = model(inputs)[:, 0], targets
    terms = [risk[time >= time[row]].logsumexp(0) - risk[row] for row in event.nonzero()[:, 0]]
    return sum(terms) / len(risk)


def next_tokens(model, inputs, targets):
    return cross_entropy(model(**inputs).logits.flatten(0, 1), targets.flatten())


PLAIN = {
    "segmentation": (lambda model, x, y: cross_entropy(model(x), y), torch.optim.Adam, 0),
    "survival": (cox, torch.optim.SGD, 0),
    "lora": (next_tokens, torch.optim.AdamW, 1.0),
}


@pytest.mark.parametrize("name", PLAIN)
def test_with_no_filter_it_matches_a_plain_loop(example, tmp_path, name):
    config = example(name, "rounds=2", "sites=3", "filter.rule=none", "evaluation.every=2")
    run_config(config, tmp_path, print)
    task = getattr(sys.modules[name], config.task.name.rpartition(":")[2])(**config.task.options)
    task.sites, training, (loss, optimizer, clip) = 3, config.training, PLAIN[name]
    rates = [training.learning_rate, training.learning_rate / (2 if training.schedule else 1)]
    datasets = [task.data(site, None)[0] for site in range(3)]
    size, epochs = training.batch_size, training.epochs
    wanted = fedavg(task.model, datasets, loss, optimizer, rates, size, epochs, clip)[0]
    found = load_file(tmp_path / "model.safetensors")
    assert found.keys() == wanted.keys()
    gaps = np.concatenate([abs(found[key] - values).ravel() for key, values in wanted.items()])
    assert gaps.max() < 1e-5
