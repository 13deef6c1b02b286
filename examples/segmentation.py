"""Segmentation: a class for each pixel, with the default loss and Dice as a secure sum."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import secagg


class Lesions(secagg.Task):
    classes = ["background", "organ", "lesion"]
    metric_shapes = {"overlap": 3, "area": 3}

    def model(self):
        return nn.Sequential(
            nn.Conv2d(1, 16, 5, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 3, 1),
        )

    def data(self, site, path):
        """Made-up scans: a disc with a spot in it. A real site would read its own from `path`."""
        random, line = torch.Generator().manual_seed(site), torch.arange(24.0)
        x, y = 8 + 8 * torch.rand(2, 80, 1, 1, generator=random)
        distance = torch.hypot(line - x, line[:, None] - y)
        masks = (distance < 8).long() + (distance < 3).long()
        scans = (masks + 0.1 * site + 0.7 * torch.randn(masks.shape, generator=random))[:, None]
        return TensorDataset(scans[16:], masks[16:]), TensorDataset(scans[:16], masks[:16])

    def optimizer(self, parameters, learning_rate):
        return torch.optim.Adam(parameters, learning_rate)

    def metric_sums(self, outputs, targets):
        said, true = (nn.functional.one_hot(each, 3) for each in (outputs.argmax(1), targets))
        return {"overlap": (said * true).sum((0, 1, 2)), "area": (said + true).sum((0, 1, 2))}

    def finish_metrics(self, sums):
        dice = 2 * sums["overlap"] / sums["area"]
        return {"dice": dice[1:].mean(), "lesion dice": dice[2]}
