"""A PyTorch module, and the part of it that travels."""

from pathlib import Path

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
    """A frozen parameter stays at home, and a tied one travels once."""

    def __init__(self, task: Task, config: Config) -> None:
        torch.set_num_threads(1)  # the order of a floating-point sum depends on the threads
        on_gpu = config.training.device == "auto" and torch.cuda.is_available()
        self.device = torch.device("cuda" if on_gpu else "cpu")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)
            module = task.model()
        if not isinstance(module, nn.Module):
            raise ConfigError(f"task.name: model() gave {type(module).__name__}, not an nn.Module")
        self.module = module.to(self.device)
        state = self.module.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        self._sent = {
            name: tensor
            for name, tensor in state.items()
            if first_names[id(tensor)] == name
            and isinstance(tensor, torch.Tensor)
            and not _frozen(tensor)
        }
        self.parameters = [each for each in self._sent.values() if isinstance(each, nn.Parameter)]
        self.buffers = {n for n, each in self._sent.items() if not isinstance(each, nn.Parameter)}
        if not self.parameters:
            raise ConfigError("task.name: the model has no parameter that is not frozen")
        if config.model.init_sha256:
            self._start_from(config)

    def read(self) -> Tensors:
        """NumPy has no bfloat16, and a mean of halves is worth more than half precision."""
        return {
            name: tensor.detach().to("cpu", _wide(tensor), copy=True).numpy()
            for name, tensor in self._sent.items()
        }

    def write(self, model: Tensors) -> None:
        if {name: values.shape for name, values in model.items()} != self.shapes:
            raise ConfigError("the model's tensors are not those of this task's network")
        with torch.no_grad():
            for name, tensor in self._sent.items():
                tensor.copy_(torch.tensor(model[name]))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._sent.items()}

    def _start_from(self, config: Config) -> None:
        state = self.module.state_dict(keep_vars=True)
        if config.model.init is None:
            raise ConfigError('the plan starts from a checkpoint: put init = "PATH" in policy.toml')
        given = _checkpoint(Path(config.model.init), config.model.init_sha256)
        loaded = {id(state[name]) for name in given if name in state}
        if extra := [name for name in given if name not in state]:
            raise ConfigError(f"model.init: the model has no tensor {extra[0]!r}")
        if missing := [name for name, tensor in self._sent.items() if id(tensor) not in loaded]:
            raise ConfigError(f"model.init: it lacks the tensor {missing[0]!r}")
        if odd := [name for name in given if given[name].shape != state[name].shape]:
            found, wanted = (tuple(each[odd[0]].shape) for each in (given, state))
            raise ConfigError(f"model.init: {odd[0]!r} has shape {found}, and the model's {wanted}")
        self.module.load_state_dict(given, strict=False)


def _frozen(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype


def _checkpoint(path: Path, sha256: str | None) -> dict[str, torch.Tensor]:
    if file_sha256(path) != sha256:
        raise ConfigError(f"model.init: {path} does not have the SHA-256 {sha256}")
    try:
        return load_file(path)
    except SafetensorError:
        raise ConfigError(
            f"model.init: {path} is not a safetensors file: save it with "
            "safetensors.torch.save_model, since loading a pickle could run code"
        ) from None
