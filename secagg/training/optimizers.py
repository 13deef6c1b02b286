"""What secagg adds to a task's optimiser: a quick default, and FedProx's pull."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from secagg.errors import ConfigError


class PlainSGD:
    """As much of SGD as the default step needs, since torch.optim takes seconds to start."""

    def __init__(self, parameters: Sequence[nn.Parameter], rate: float) -> None:
        self._parameters, self._rate = parameters, rate
        self._hooks: list[Callable[[], None]] = []

    def register_step_pre_hook(self, hook: Callable[[], None]) -> None:
        self._hooks.append(hook)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        for hook in self._hooks:
            hook()
        with torch.no_grad():
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=self._rate)


@contextmanager
def proximal(
    optimizer: torch.optim.Optimizer, parameters: Sequence[nn.Parameter], mu: float
) -> Iterator[None]:
    """Make each step of the optimiser pull the parameters back to where they are now (FedProx)."""
    if not mu:
        yield
        return
    pairs, stepped = [(each, each.detach().clone()) for each in parameters], False

    def pull(*_: object) -> None:
        nonlocal stepped
        stepped = True
        for parameter, anchor in pairs:
            if parameter.grad is not None:
                parameter.grad = mu * (parameter.detach() - anchor) + parameter.grad

    handle = optimizer.register_step_pre_hook(pull)
    try:
        yield
    finally:
        if handle:  # a task may use one optimiser for every round
            handle.remove()
    if not stepped and not all(torch.equal(*pair) for pair in pairs):
        raise ConfigError(
            "strategy.name: FedProx acts through the optimiser that the task is given, "
            "and this task trained without it"
        )
