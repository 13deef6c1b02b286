"""What secagg adds to a task's optimiser: a quick default, and a strategy's corrections."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from secagg.config.schema import SCAFFOLD, Strategy
from secagg.errors import ConfigError


class PlainSGD:
    """As much of SGD as the default step needs, since torch.optim takes seconds to start."""

    def __init__(self, parameters: Sequence[nn.Parameter], rate: float) -> None:
        self._parameters, self._rate = parameters, rate

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        with torch.no_grad():
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=self._rate)


@contextmanager
def steered(
    optimizer: torch.optim.Optimizer,
    parameters: Sequence[nn.Parameter],
    strategy: Strategy,
    shifts: Sequence[tuple[nn.Parameter, torch.Tensor]],
    batches: int,
) -> Iterator[None]:
    """Change the gradients before each step of the optimiser, if the strategy calls for it.

    FedProx pulls the parameters back to where they are now, and SCAFFOLD adds its `shifts`.
    """
    if not (mu := strategy.proximal_mu) and strategy.name != SCAFFOLD:
        yield
        return
    pairs, steps = [(each, each.detach().clone()) for each in parameters], 0

    def steer(_: object, args: Sequence[object], kwargs: dict[str, object]) -> None:
        nonlocal steps
        if any(map(callable, (*args, *kwargs.values()))):
            raise ConfigError(
                f"strategy.name: {strategy.name} changes the gradients before each step, and a "
                "closure would compute them again: call backward(), and then step() with none"
            )
        steps += 1
        for parameter, anchor in pairs if mu else ():
            if parameter.grad is not None:
                parameter.grad = mu * (parameter.detach() - anchor) + parameter.grad
        for parameter, shift in shifts:
            parameter.grad = shift.clone() if parameter.grad is None else shift + parameter.grad

    undo = _before_each_step(optimizer, steer)
    try:
        yield
    finally:
        undo()  # a task may use one optimiser for every round
    if not steps and not all(torch.equal(*pair) for pair in pairs):
        raise ConfigError(
            f"strategy.name: {strategy.name} acts through the optimiser that the task is given, "
            "and this task trained without it"
        )
    if strategy.name == SCAFFOLD and steps > batches:  # its variates would overshoot, and grow
        raise ConfigError("strategy.name: SCAFFOLD allows a task at most one step for each batch")


def _before_each_step(optimizer: Any, hook: Callable[..., None]) -> Callable[[], None]:
    """Have `hook` called as PyTorch calls a step's pre-hook, and return what undoes that."""
    with suppress(AttributeError):  # a wrapper such as Lookahead may have no hooks
        return cast(Callable[[], None], optimizer.register_step_pre_hook(hook).remove)
    step = optimizer.step

    def hooked(*args: object, **kwargs: object) -> object:
        hook(optimizer, args, kwargs)
        return step(*args, **kwargs)

    optimizer.step = hooked
    return partial(setattr, optimizer, "step", step)
