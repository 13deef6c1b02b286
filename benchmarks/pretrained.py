"""distilgpt2 through one filtered round, beside the plain mean. It needs `transformers`.

Three sites each take one step on a sentence of their own. The model is downloaded by its name.
"""

import logging
import tempfile
import time

import numpy as np
import torch
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from transformers import AutoModelForCausalLM, AutoTokenizer

import secagg
from secagg.engines.local_grid import LocalGrid
from secagg.transports.flower.records import array_record

NAME = "distilbert/distilgpt2"
NOTES = (
    "The patient was admitted with a fever and a dry cough.",
    "The wound has healed well and the stitches were removed.",
    "Her blood pressure fell after the dose was raised.",
)
RATE = 1e-3


def main():
    logging.getLogger("flwr").setLevel(logging.WARNING)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME),
        AutoTokenizer.from_pretrained(NAME),
    )
    batches = [tokenizer(note, return_tensors="pt").input_ids for note in NOTES]
    parameters = dict(model.named_parameters())  # in which the tied embedding appears once
    start = {name: tensor.detach().numpy() for name, tensor in parameters.items()}
    plain = {name: np.zeros(values.shape) for name, values in start.items()}

    def loss():
        return sum(model(batch, labels=batch).loss.item() for batch in batches) / len(batches)

    def train(message, context):
        batch = batches[context.node_config["partition-id"]]
        gradients = torch.autograd.grad(model(batch, labels=batch).loss, list(parameters.values()))
        trained = {n: start[n] - RATE * g.numpy() for n, g in zip(start, gradients, strict=True)}
        for name, values in trained.items():
            plain[name] += values.astype(np.float64) / len(NOTES)
        content = {"arrays": array_record(trained), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    with tempfile.TemporaryDirectory() as folder:
        app = ClientApp(mods=[secagg.SecureMod(secagg.provision(folder, len(NOTES)))])
        app.train()(train)
        strategy, began = (
            secagg.SecureStrategy(FedAvg(fraction_evaluate=0), folder),
            time.monotonic(),
        )
        result = strategy.start(LocalGrid(app, len(NOTES)), array_record(start), 1).arrays
    seconds, before = time.monotonic() - began, loss()
    error = max(np.abs(result[name].numpy() - plain[name]).max() for name in plain)
    model.load_state_dict(result.to_torch_state_dict(), strict=False)
    print(f"{sum(values.size for values in start.values()):,} parameters in {seconds:.0f} s")
    print(f"loss {before:.3f} -> {loss():.3f}; at most {error:.1e} from the plain mean")


if __name__ == "__main__":
    main()
