"""One site's round through a `Task`, beside the same steps in a bare PyTorch loop.

Both take the same batches on one thread, in turns, and each is given its least processor time.
The task's time includes loading the round's model and copying the result. Name examples to
measure only those; `lora` needs `transformers` and `peft`, and downloads distilgpt2.
"""

import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from secagg.config.loading import load_config
from secagg.data.images import batch_positions
from secagg.training.catalogue import load_trainer

EXAMPLES = Path(__file__).parents[1] / "examples"
REPEATS = {"cnn": 60, "segmentation": 40, "survival": 100, "lora": 5}


def bare_loop(name, config, task):
    """Return one round as someone would write it with no framework."""
    model, dataset, rate = (
        task.model().train(),
        task.data(0, None)[0],
        config.training.learning_rate,
    )
    parameters = [each for each in model.parameters() if each.requires_grad]
    positions = [
        rows.tolist() for rows in batch_positions(config, len(dataset), [config.seed, 0, 1])
    ]

    def loss_of(inputs, targets):
        if name == "lora":
            logits = model(**inputs, use_cache=False).logits
            return cross_entropy(logits.flatten(0, 1), targets.flatten())
        if name == "survival":
            return task.loss(model(inputs), targets, None)
        return cross_entropy(model(inputs), targets)

    def run():
        optimizer = task.optimizer(parameters, rate) or torch.optim.SGD(parameters, rate)
        if isinstance(dataset, TensorDataset):  # slicing is quicker than a DataLoader
            batches = (dataset[torch.tensor(rows)] for rows in positions)
        else:
            batches = DataLoader(dataset, batch_sampler=positions)
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss_of(inputs, targets).backward()
            if name == "lora":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return run


def seconds(run):
    started = time.process_time()
    run()
    return time.process_time() - started


def measure(name):
    config = load_config(EXAMPLES / f"{name}.toml", ["training.device=cpu"])
    trainer = load_trainer(config)
    runs = (
        bare_loop(name, config, trainer.task),
        lambda: trainer.train(trainer.initial_model(), 0, 1),
    )
    times = [[seconds(run) for run in runs] for _ in range(REPEATS[name])]
    bare, task = map(min, zip(*times, strict=True))
    print(f"| `{name}` | {bare * 1000:,.1f} ms | {task * 1000:,.1f} ms | {task / bare:.2f}× |")


if __name__ == "__main__":
    print("| Example | Bare loop | Through a `Task` | Ratio |\n|---|---|---|---|")
    for example in sys.argv[1:] or REPEATS:
        measure(example)
