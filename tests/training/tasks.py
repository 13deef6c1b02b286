"""Small tasks of many kinds, and the few lines that run one."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import secagg
from secagg.config.schema import Config
from secagg.training import scores
from secagg.training.catalogue import load_trainer


def config_for(task, **settings):
    """Return a config with no filter, for a class at the top level of any module."""
    usual = {
        "engine": "inprocess",
        "sites": 3,
        "rounds": 1,
        "task": {"name": f"{task.__module__}:{task.__name__}"},
        "training": {"batch_size": 8, "learning_rate": 0.1},
        "filter": {"rule": "none"},
    }
    return Config(**usual | settings)


def trained(task, **settings):
    """Return the model after one round at the first site, and its training metrics."""
    trainer = load_trainer(config_for(task, **settings))
    return trainer.train(trainer.initial_model(), 0, 1)


def scores_of(trainer, model):
    return trainer.finish_scores(trainer.tally(scores.SCORES, model, 0))


class Rows(secagg.Task):
    """Each site has more rows than the last, and another mean."""

    classes = ("no", "yes")
    outputs = 2

    def model(self):
        return nn.Linear(4, self.outputs)

    def examples(self, inputs, site):
        return TensorDataset(inputs, self.targets(inputs, site))

    def targets(self, inputs, site):
        return (inputs[:, 0] > inputs[:, 1]).long()

    def data(self, site, path):
        inputs = torch.randn(44 + 8 * site, 4, generator=torch.Generator().manual_seed(site)) + site
        return self.examples(inputs[12:], site), self.examples(inputs[:12], site)


class Labels(Rows):
    classes, outputs = ("a", "b", "c"), 3

    def targets(self, inputs, site):
        return inputs[:, :3] > 0


class LabelsAsFloats(Labels):
    def targets(self, inputs, site):
        return super().targets(inputs, site).float()


class LabelsWithOwnLoss(LabelsAsFloats):
    classes = None

    def loss(self, outputs, targets, class_weights):
        return functional.binary_cross_entropy_with_logits(outputs, targets)


class Amounts(Rows):
    classes, outputs = None, 1

    def targets(self, inputs, site):
        return inputs[:, 0]


class Quantiles(Amounts):
    def loss(self, outputs, targets, class_weights):
        errors = targets - outputs.squeeze()
        return torch.maximum(0.9 * errors, -0.1 * errors).mean()


class SignedTimes(Amounts):
    """Survival, with one number for each output: its sign says whether the event was seen."""

    def targets(self, inputs, site):
        return (-inputs[:, 0]).exp() * inputs[:, 3].sign()

    def loss(self, outputs, targets, class_weights):
        risk, time = outputs[:, 0], targets.abs()
        at_risk = torch.where(time >= time[:, None], risk, -torch.inf).logsumexp(1)
        return ((at_risk - risk) * (targets > 0)).mean()


class Pixels(Rows):
    """A mask as image libraries give it: bytes, with an axis of one channel."""

    def model(self):
        return nn.Conv2d(1, 2, 1)

    def examples(self, inputs, site):
        return TensorDataset(images := inputs.reshape(-1, 1, 2, 2), (images > 0).byte())


class Tokens(Rows):
    classes = None

    def model(self):
        return nn.Embedding(7, 7)

    def examples(self, inputs, site):
        ids = (3 * inputs).long() % 7
        return TensorDataset(ids, torch.where(ids == 0, -100, (ids + 1) % 7))


class Tags(Tokens):
    classes = tuple("abcdefg")


class _TwoHeads(nn.Linear):
    def forward(self, inputs):
        return dict(zip("ab", super().forward(inputs).T, strict=True))


class Dicts(Amounts):
    def model(self):
        return _TwoHeads(4, 2)

    def examples(self, inputs, site):
        return [(row, {"a": row[0], "b": row[1]}) for row in inputs]

    def loss(self, outputs, targets, class_weights):
        return sum(functional.mse_loss(outputs[key], targets[key]) for key in targets)


class Counted(Rows):
    metric_shapes = {"said": 2, "rows": ()}

    def metric_sums(self, outputs, targets):
        return {"said": outputs.argmax(1).bincount(minlength=2), "rows": len(targets)}

    def finish_metrics(self, sums):
        return {"said yes": sums["said"][1] / sums["rows"], "rows": sums["rows"]}


class FedBN(Rows):
    local_tensors = (nn.BatchNorm1d,)

    def model(self):
        layers = nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2)
        return nn.Sequential(*layers)
