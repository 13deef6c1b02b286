"""The tasks of large_model.py. As a script, this trains one with nothing but PyTorch.

python benchmarks/large_model_tasks.py TASK PARAMETERS
"""

import sys
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    Task = object
else:
    from secagg import Task

ROWS, ROUNDS, BATCH, RATE = 8, 2, 4, 0.001
ATTACK = -10
BLOCKS = 32


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


class Plain(Task):
    """Residual blocks in 196 tensors, trained by plain SGD. The last site climbs its loss."""

    def __init__(self, parameters):
        self.width, self.pull = round((parameters / BLOCKS / 8) ** 0.5), 1

    def model(self):
        width = self.width
        blocks = (
            Residual(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(BLOCKS)
        )
        return nn.Sequential(nn.Linear(16, width), *blocks, nn.Linear(width, 1))

    def data(self, site, path):
        self.pull = ATTACK if site == self.sites - 1 else 1
        inputs = torch.randn(2, ROWS, 16, generator=torch.Generator().manual_seed(site))
        return [TensorDataset(each, 2 + each[:, :1]) for each in inputs]

    def call_model(self, model, inputs):
        return model(inputs)

    def loss(self, outputs, targets, class_weights):
        return nn.functional.l1_loss(outputs, targets)

    def backward(self, model, batch):
        loss = self.loss(self.call_model(model, batch[0]), batch[1], None)
        (self.pull * loss).backward()
        return loss

    def training_step(self, model, batch, optimizer):
        optimizer.zero_grad()
        loss = self.backward(model, batch)
        optimizer.step()
        return loss


class Deep(Plain):
    """It steps each tensor as its gradient arrives, so training takes little beyond the model.

    That leaves no freed gradients in which a copy of the model could hide.
    """

    def training_step(self, model, batch, optimizer):
        step = partial(descend, optimizer.param_groups[0]["lr"])
        hooks = [each.register_post_accumulate_grad_hook(step) for each in model.parameters()]
        loss = self.backward(model, batch)
        for hook in hooks:
            hook.remove()
        return loss


class Pretrained(Plain):
    """distilgpt2, whose embedding is tied and holds half of its values. It needs `transformers`."""

    def model(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def data(self, site, path):
        super().data(site, path)
        first = torch.randint(
            1000, 1100, (2, ROWS, 1), generator=torch.Generator().manual_seed(site)
        )
        return [TensorDataset(each[:, :-1], each[:, 1:]) for each in first + torch.arange(9)]

    def call_model(self, model, inputs):
        return model(inputs).logits

    def loss(self, outputs, targets, class_weights):
        return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def descend(rate, parameter):
    parameter.data.sub_(parameter.grad, alpha=rate)
    parameter.grad = None


if __name__ == "__main__":
    torch.set_num_threads(1)
    task = globals()[sys.argv[1]](int(sys.argv[2]))
    task.sites = 2
    module = task.model().train()
    for _ in range(ROUNDS):
        sgd = torch.optim.SGD(module.parameters(), RATE)
        for each_batch in DataLoader(task.data(0, None)[0], BATCH):
            task.training_step(module, each_batch, sgd)
