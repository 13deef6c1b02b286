"""A language model with LoRA: only the adapters are sent. It needs `transformers` and `peft`."""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import secagg


class Lora(secagg.Task):
    metric_shapes = {"surprise": (), "tokens": ()}

    def __init__(self, base="distilbert/distilgpt2"):
        self.base = base

    def model(self):
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(self.base), lora)

    def data(self, site, path):
        """A share of Python's reference manual. A real site would read its own text from `path`."""
        text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
        ids = AutoTokenizer.from_pretrained(self.base)(text[:100_000], verbose=False).input_ids
        pieces = torch.tensor(ids).unfold(0, 33, 33)[site :: self.sites][:40]
        rows = [({"input_ids": piece[:-1]}, piece[1:]) for piece in pieces]
        return rows[8:], rows[:8]

    def call_model(self, model, inputs):
        return model(**inputs, use_cache=False).logits

    def optimizer(self, parameters, learning_rate):
        return torch.optim.AdamW(parameters, learning_rate)

    def training_step(self, model, batch, optimizer):
        optimizer.zero_grad()
        loss = self.batch_loss(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    def metric_sums(self, outputs, targets):
        tokens = targets.numel()
        return {"surprise": tokens * self.loss(outputs, targets, None), "tokens": tokens}

    def finish_metrics(self, sums):
        return {"perplexity": (sums["surprise"] / sums["tokens"]).exp()}
