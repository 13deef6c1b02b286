"""A convolutional network with batch norm, on data that the task loads itself."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import secagg


class Digits(secagg.Task):
    classes = list("0123456789")

    def model(self):
        return nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 8 * 8, 10),
        )

    def data(self, site, path):
        """A real site would read its own files from `path`."""
        digits, mine = load_digits(), slice(site, None, self.sites)
        images = torch.tensor(digits.images[mine, None] / 16, dtype=torch.float32)
        labels = torch.tensor(digits.target[mine])
        cut = len(labels) // 5
        return TensorDataset(images[cut:], labels[cut:]), TensorDataset(images[:cut], labels[:cut])
