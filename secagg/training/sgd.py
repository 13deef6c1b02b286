"""One step of training."""

from collections.abc import Sequence

import torch


def step(
    loss: torch.Tensor,
    parameters: Sequence[torch.Tensor],
    rate: float,
    optimizer: torch.optim.Optimizer | None = None,
    proximal_mu: float = 0.0,
    anchors: Sequence[torch.Tensor] = (),
) -> None:
    """With no optimiser it is plain SGD, since torch.optim takes seconds to start in a process."""
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    with torch.no_grad():
        for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            if gradient is not None and proximal_mu:  # FedProx pulls towards the round's model
                gradient = gradient + proximal_mu * (parameter - anchors[index])
            if optimizer:
                parameter.grad = gradient
            elif gradient is not None:
                parameter.sub_(gradient, alpha=rate)
    if optimizer:
        optimizer.step()
