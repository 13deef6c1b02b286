"""Your model. Every method is optional: secagg has a default for each."""

from torch import nn

import secagg


class MyTask(secagg.Task):
    def __init__(self, width: int = 64) -> None:
        self.width = width

    def model(self) -> nn.Module:
        # secagg has set self.inputs and self.outputs from the config's [data].
        return nn.Sequential(
            nn.Linear(self.inputs[0], self.width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(self.width, self.outputs),
        )

    # For data that is not a table, name its classes and load it yourself:
    #
    # classes = ["healthy", "ill"]
    #
    # def data(self, site, path):
    #     return training_dataset, held_out_dataset
    #
    # def optimizer(self, parameters, learning_rate):
    #     import torch
    #
    #     return torch.optim.AdamW(parameters, learning_rate)
