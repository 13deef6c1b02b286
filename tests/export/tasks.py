"""Tasks whose models are exported."""

import torch
from torch import nn

import secagg

MARK = 1234.5678  # a value of the sites' data


class FrozenBody(secagg.Task):
    """On a table, with a random layer that is in no model's file."""

    def model(self):
        body = nn.Linear(*self.inputs, 16).requires_grad_(False)
        return nn.Sequential(body, nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, self.outputs))


class Pixels(secagg.Task):
    classes = ("tissue", "lesion")

    def __init__(self, flaw=""):
        self.flaw = flaw

    def model(self):
        return nn.Conv2d(1, 2, 3, padding=1)

    def call_model(self, model, inputs):
        outputs = model(inputs["scan"] * inputs["level"][:, None, None, None] / 1000)
        if self.flaw == "branch" and outputs.sum() > 0:
            return outputs / 2
        return outputs + torch.rand_like(outputs) if self.flaw == "random" else outputs

    def data(self, site, path):
        scans = torch.randn(12, 1, 6, 6, generator=torch.Generator().manual_seed(site))
        rows = [({"scan": x, "level": torch.tensor(MARK)}, (x[0] > 0).long()) for x in scans]
        return rows[2:], rows[:2]


class Lora(secagg.Task):
    """On a saved GPT-2, or with no `base` on a random one."""

    def __init__(self, base=""):
        self.base = base

    def model(self):
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2LMHeadModel

        base = GPT2LMHeadModel.from_pretrained(self.base) if self.base else tiny_gpt2()
        return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))

    def call_model(self, model, inputs):
        return model(input_ids=inputs, use_cache=False).logits

    def data(self, site, path):
        tokens = (torch.arange(9) + torch.arange(site, site + 8)[:, None]) % 20
        rows = [(row[:-1], row[1:]) for row in tokens]
        return rows[2:], rows[:2]


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **ends, initializer_range=0.2))


class OwnOutputs(secagg.Task):
    """On a table, with outputs that only its own loss can read."""

    def __init__(self, width):
        self.width = int(width)

    def model(self):
        return nn.Linear(*self.inputs, self.width or 1)

    def call_model(self, model, inputs):
        return model(inputs) if self.width else model(inputs)[:, 0]

    def loss(self, outputs, targets, class_weights):
        return outputs.square().mean()
