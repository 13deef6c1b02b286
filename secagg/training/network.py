"""A task's PyTorch module: running it, stepping it, and the tensors of it that are sent."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from secagg.config.schema import Config
from secagg.errors import ConfigError
from secagg.storage.model_file import file_sha256
from secagg.tensors.layout import Tensors
from secagg.training.task import Task


class Network:
    """A network holds a task's module on its device, and exchanges its tensors as NumPy arrays.

    A frozen parameter or a quantised tensor is not exchanged, and a tied one is exchanged once.
    """

    def __init__(self, task: Task, config: Config) -> None:
        torch.set_num_threads(1)  # the order of a floating-point sum depends on the threads
        # The shipped image network stays on the CPU, where its results repeat exactly.
        wants_gpu = config.training.device == "auto" and not config.has_test_set
        self.device = torch.device("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")
        self._rate = config.training.learning_rate
        self._proximal_mu = config.strategy.arguments.get("proximal_mu", 0.0)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)
            module = task.model()
        if not isinstance(module, nn.Module):
            raise ConfigError(f"task.name: model() gave {type(module).__name__}, not an nn.Module")
        self.module = module.to(self.device)
        state = self.module.state_dict(keep_vars=True)
        if lazy := [name for name, each in state.items() if nn.parameter.is_lazy(each)]:
            raise ConfigError(
                f"task.name: the tensor {lazy[0]!r} is lazy, and has no shape yet: "
                "in model(), call the module on one batch before you return it"
            )
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        distinct = {name: each for name, each in state.items() if first_names[id(each)] == name}
        self._sent = {name: each for name, each in distinct.items() if _is_sent(each)}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in self._sent.items()}
        self.parameters = [each for each in self._sent.values() if isinstance(each, nn.Parameter)]
        self.buffers = {n for n, each in self._sent.items() if not isinstance(each, nn.Parameter)}
        if not self.parameters:
            raise ConfigError("task.name: the model has no parameter that is not frozen")
        if config.model.init_sha256:
            self._load_checkpoint(config)

    def __call__(self, inputs: Any) -> torch.Tensor:
        """Return the module's outputs for one batch."""
        outputs: torch.Tensor = self.module(self.on_device(inputs))
        return outputs

    def on_device(self, value: Any) -> Any:
        """Return an array, or a list or dict of them, as tensors on the module's device."""
        if isinstance(value, np.ndarray):  # the commonest case, by the quickest way
            return torch.from_numpy(value).to(self.device)
        if isinstance(value, Mapping):
            return {key: self.on_device(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.on_device(each) for each in value]
        return value if isinstance(value, str) else torch.as_tensor(value, device=self.device)

    @contextmanager
    def training(self, model: Tensors, seed: list[int]) -> Iterator[None]:
        """Load `model` for training, with random numbers that depend on `seed` alone."""
        with torch.random.fork_rng(devices=[]):
            # torch.manual_seed also seeds every GPU, which takes as long as several small steps.
            generator = torch.default_generator if self.device.type == "cpu" else torch
            generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
            self._write(model)
            self.module.train()
            self._anchors = [each.detach().clone() for each in self.parameters if self._proximal_mu]
            yield

    def evaluating(self, model: Tensors) -> torch.no_grad:
        """Load `model` for evaluation, and return a context in which no gradient is kept."""
        self._write(model)
        self.module.eval()
        return torch.no_grad()

    def step(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer | None) -> None:
        """Take one step down the gradient of `loss`, within `training`.

        With no optimiser it is plain SGD, since torch.optim takes seconds to start in a process.
        """
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        with torch.no_grad():
            for index, parameter in enumerate(self.parameters):
                gradient = gradients[index]
                if gradient is not None and self._proximal_mu:  # FedProx: towards the round's model
                    gradient = gradient + self._proximal_mu * (parameter - self._anchors[index])
                if optimizer:
                    parameter.grad = gradient
                elif gradient is not None:
                    parameter.sub_(gradient, alpha=self._rate)
        if optimizer:
            optimizer.step()

    def read(self) -> Tensors:
        """Return a copy of the tensors that are sent. Those of 16-bit floats become float32.

        NumPy has no bfloat16, and a mean of many values is more precise than any one of them.
        """
        return {
            name: tensor.detach().to("cpu", _sent_dtype(tensor), copy=True).numpy()
            for name, tensor in self._sent.items()
        }

    def _write(self, model: Tensors) -> None:
        if {name: values.shape for name, values in model.items()} != self._shapes:
            raise ConfigError("the model's tensors are not those of this task's network")
        with torch.no_grad():
            for name, tensor in self._sent.items():
                values = torch.tensor(model[name])
                if tensor.dtype == torch.float16:  # the model is float32, whose range is wider
                    largest = torch.finfo(tensor.dtype).max
                    values = values.where(values.isinf(), values.clamp(-largest, largest))
                tensor.copy_(values)

    def _load_checkpoint(self, config: Config) -> None:
        state = self.module.state_dict(keep_vars=True)
        if config.model.init is None:
            raise ConfigError('the plan starts from a checkpoint: put init = "PATH" in policy.toml')
        given = _read_checkpoint(Path(config.model.init), config.model.init_sha256)
        loaded = {id(state[name]) for name in given if name in state}
        if extra := [name for name in given if name not in state]:
            raise ConfigError(f"model.init: the model has no tensor {extra[0]!r}")
        if missing := [name for name, tensor in self._sent.items() if id(tensor) not in loaded]:
            raise ConfigError(f"model.init: it lacks the tensor {missing[0]!r}")
        if odd := [name for name in given if given[name].shape != state[name].shape]:
            found, wanted = (tuple(each[odd[0]].shape) for each in (given, state))
            raise ConfigError(f"model.init: {odd[0]!r} has shape {found}, and the model's {wanted}")
        self.module.load_state_dict(given, strict=False)


def _is_sent(entry: object) -> bool:
    """Return whether an entry of a module's state is a buffer or a parameter that is trained."""
    if isinstance(entry, nn.Parameter):
        return entry.requires_grad
    return isinstance(entry, torch.Tensor) and not entry.is_quantized  # which cannot be trained


def _sent_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype


def _read_checkpoint(path: Path, sha256: str | None) -> dict[str, torch.Tensor]:
    if file_sha256(path) != sha256:
        raise ConfigError(f"model.init: {path} does not have the SHA-256 {sha256}")
    try:
        return load_file(path)
    except SafetensorError:
        raise ConfigError(
            f"model.init: {path} is not a safetensors file: save it with "
            "safetensors.torch.save_model, since loading a pickle could run code"
        ) from None
