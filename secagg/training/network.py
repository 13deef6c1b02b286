"""A task's PyTorch module: running it, and the tensors of it that are sent."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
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
from secagg.tensors.layout import Array, Tensors
from secagg.tensors.pages import let_go
from secagg.training.outputs import outline
from secagg.training.task import Task

_SAMPLED = 2**14  # values of each frozen tensor, for its fingerprint


class Network:
    """A network holds a task's module on its device, and exchanges its tensors as NumPy arrays.

    A frozen parameter or a quantised tensor is not exchanged, and a tied one is exchanged once.
    Those named in `local` are exchanged like the others, and it is for the site not to send them.
    """

    def __init__(self, task: Task, config: Config) -> None:
        torch.set_num_threads(1)  # the order of a floating-point sum depends on the threads
        # The shipped image network stays on the CPU, where its results repeat exactly.
        wants_gpu = config.training.device == "auto" and not config.has_test_set
        self.device = torch.device("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")
        self._task = task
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
        self._holders = _holders(self.module, {name: self._sent[name] for name in self.buffers})
        if not self.parameters:
            raise ConfigError("task.name: the model has no parameter that is not frozen")
        self.local = _local_names(task, self.module, self._sent)
        if self._sent.keys() <= self.local | self.buffers:
            raise ConfigError("task.name: local_tensors leaves no parameter for the sites to share")
        if config.model.init_sha256:
            self._load_checkpoint(config)

    def frozen_fingerprint(self) -> float | None:
        """Return a number that tells one set of frozen parameters from another, if it has any.

        A hash would not do, as the same random layers have other last bits on another CPU.
        """
        parts = []
        for index, tensor in enumerate(self.module.parameters()):
            if not tensor.requires_grad and tensor.is_floating_point():
                sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLED + 1]
                values = np.nan_to_num(sample.cpu().double().numpy(), posinf=0, neginf=0)
                direction = np.sin(np.arange(len(values)) ** 2 + index)
                length = np.linalg.norm(values)
                parts.append(values @ direction / (length or 1) + np.log1p(length))
        return round(float(sum(parts)), 7) if parts else None

    def __call__(self, inputs: Any) -> Any:
        """Return the module's outputs for one batch."""
        return self._task.call_model(self.module, self.on_device(inputs))

    def on_device(self, value: Any) -> Any:
        """Return an array, or a list or dict of them, as tensors on the module's device."""
        if isinstance(value, torch.Tensor):
            return value.to(self.device)
        if isinstance(value, np.ndarray):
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
            try:
                yield
            finally:  # or a task's loop could carry gradients over to another round or site
                for parameter in self.parameters:
                    parameter.grad = None

    def evaluating(self, model: Tensors) -> torch.no_grad:
        """Load `model` for evaluation, and return a context in which no gradient is kept."""
        self._write(model)
        self.module.eval()
        return torch.no_grad()

    def read(self, *, copy: bool) -> Tensors:
        """Return the tensors that are sent. Those of 16-bit floats become float32.

        NumPy has no bfloat16, and a mean of many values is more precise than any one of them.
        Unless they are a `copy`, they may change with the module.
        """
        return {
            name: self._current(name).detach().to("cpu", _sent_dtype(tensor), copy=copy).numpy()
            for name, tensor in self._sent.items()
        }

    def _current(self, name: str) -> torch.Tensor:
        """Return a tensor that is sent, or the one that a layer has assigned in its place."""
        first = self._sent[name]
        held = (getattr(layer, key, None) for layer, key in self._holders.get(name, ()))
        now = next((each for each in held if each is not first), first)
        if not (isinstance(now, torch.Tensor) and now.shape == first.shape):
            raise ConfigError(
                f"task.name: the buffer {name!r} has the shape {tuple(first.shape)}, and training "
                f"made it {outline(now)}: keep its shape, or register it with persistent=False"
            )
        return now

    def _write(self, model: Tensors) -> None:
        if {name: values.shape for name, values in model.items()} != self._shapes:
            raise ConfigError("the model's tensors are not those of this task's network")
        with torch.no_grad():
            for name, tensor in self._sent.items():
                values = _borrowed(model[name])
                if tensor.dtype == torch.float16:  # the model is float32, whose range is wider
                    largest = torch.finfo(tensor.dtype).max
                    values = values.where(values.isinf(), values.clamp(-largest, largest))
                tensor.copy_(values)
                let_go(model[name])
                # What a layer assigned in its place may be a view of a site's data, so it goes.
                for layer, key in self._holders.get(name, ()):
                    if getattr(layer, key, None) is not tensor:
                        setattr(layer, key, tensor.to(self.device))

    def _load_checkpoint(self, config: Config) -> None:
        state = self.module.state_dict(keep_vars=True)
        if config.model.init is None:
            raise ConfigError('the plan starts from a checkpoint: put init = "PATH" in policy.toml')
        given = _read_checkpoint(Path(config.model.init), config.model.init_sha256)
        loaded = {id(state[name]) for name in given if name in state}
        shared = {name: each for name, each in self._sent.items() if name not in self.local}
        if extra := [name for name in given if name not in state]:
            raise ConfigError(f"model.init: the model has no tensor {extra[0]!r}")
        if missing := [name for name, tensor in shared.items() if id(tensor) not in loaded]:
            raise ConfigError(f"model.init: it lacks the tensor {missing[0]!r}")
        if odd := [name for name in given if given[name].shape != state[name].shape]:
            found, wanted = (tuple(each[odd[0]].shape) for each in (given, state))
            raise ConfigError(f"model.init: {odd[0]!r} has shape {found}, and the model's {wanted}")
        self.module.load_state_dict(given, strict=False)


def _borrowed(values: Array) -> torch.Tensor:
    """Return an array as a tensor that is only to be read, with no copy made."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.as_tensor(values)


def _holders(
    module: nn.Module, buffers: Mapping[str, torch.Tensor]
) -> dict[str, list[tuple[nn.Module, str]]]:
    """Return the layers that hold each buffer, with their own name for it."""
    places = defaultdict(list)
    for layer in module.modules():
        for key, tensor in layer.named_buffers(recurse=False, remove_duplicate=False):
            places[id(tensor)].append((layer, key))
    return {name: places[id(tensor)] for name, tensor in buffers.items()}


def _local_names(task: Task, module: nn.Module, sent: Mapping[str, torch.Tensor]) -> set[str]:
    """Return the tensors that `local_tensors` picks. A tied one is picked by any of its names."""
    state, given, local = module.state_dict(keep_vars=True), task.local_tensors, set()
    for wanted in [given] if isinstance(given, str | type) else given:
        if isinstance(wanted, str):
            patterns = (wanted, f"{wanted}.*")
            picked = [t for name, t in state.items() if any(fnmatchcase(name, p) for p in patterns)]
        elif isinstance(wanted, type):
            layers = (each for each in module.modules() if isinstance(each, wanted))
            picked = [t for each in layers for t in each.state_dict(keep_vars=True).values()]
        else:
            raise ConfigError("task.name: local_tensors takes tensors' names and layers' classes")
        ids = set(map(id, picked))
        # A misspelt name must not send what its author meant to keep.
        if not (names := {name for name, tensor in sent.items() if id(tensor) in ids}):
            raise ConfigError(
                f"task.name: local_tensors: {getattr(wanted, '__name__', wanted)!r} matches no "
                f"tensor that is trained; their names run from {next(iter(sent))!r} to "
                f"{list(sent)[-1]!r}"
            )
        local |= names
    return local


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
