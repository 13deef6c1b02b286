"""A run's model as one PyTorch module, from raw inputs to predictions, and inputs to try it on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from secagg.config.data import schema_of
from secagg.data.census import Statistics
from secagg.data.tables.reader import Table
from secagg.errors import ConfigError
from secagg.tensors.layout import Array, Tensors
from secagg.training.task import overrides
from secagg.training.task_loading import user_traceback
from secagg.training.torch_trainer import TorchTrainer, source_for
from secagg.training.trainer import Trainer

NUMBERS, CATEGORIES = "numbers", "categories"
_ROWS = 7


@dataclass(frozen=True)
class WholeModel:
    """What is exported. A file is right if it turns `inputs` into `expected`, as secagg does."""

    module: nn.Module
    inputs: Any  # one batch
    expected: dict[str, Array]  # by the output's name
    about: dict[str, Any]  # what a user must know to feed it and to read its outputs
    unit: float = 1.0  # of the outputs, below which a difference counts in full

    def first_rows(self, count: int) -> Any:
        return tree_map(lambda tensor: tensor[:count].clone(), self.inputs)

    @property
    def input_names(self) -> list[str]:
        return _names(self.inputs, "input")


def whole_model(trainer: TorchTrainer, model: Tensors) -> WholeModel:
    """Return the trainer's network with `model` in it. Only a task's own data is ever read."""
    if trainer.config.data.name == "table" and not overrides(trainer.task, "data"):
        return _of_a_table(trainer, model)
    module, inputs, classes = _Called(trainer).eval(), _some_inputs(trainer), trainer.task.classes
    with user_traceback(trainer.config.task.import_string), trainer.network.evaluating(model):
        outputs = module(tree_map(torch.clone, inputs))
    expected = dict(
        zip(_names(outputs, "output"), map(as_array, tree_leaves(outputs)), strict=True)
    )
    return WholeModel(module, inputs, expected, {"classes": classes and list(map(str, classes))})


def as_array(tensor: torch.Tensor) -> Array:
    return tensor.detach().double().numpy()


class _Called(nn.Module):
    """The network, called as its task calls it."""

    def __init__(self, trainer: TorchTrainer) -> None:
        super().__init__()
        self.model, self._call = trainer.network.module, trainer.task.call_model

    def forward(self, inputs: Any) -> Any:
        outputs = self._call(self.model, inputs)
        # A library's own kind of mapping would need that library wherever the file is loaded.
        return dict(outputs) if isinstance(outputs, Mapping) else outputs


class OnATable(nn.Module):
    """A model from a table's raw columns to what `secagg predict` would write."""

    sizes: torch.Tensor

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        known, self.schema = trainer.statistics, schema_of(trainer.config.data)
        self._label = None if trainer.classes else (known.mean[-1], known.scale[-1])
        self.keep(sizes=np.array(list(map(len, self.schema.categories.values())), np.int64))

    def keep(self, **arrays: Array) -> None:
        for name, values in arrays.items():
            if values.size:  # PyTorch cannot load an empty one
                self.register_buffer(name, torch.from_numpy(values.copy()))

    def outputs(self, inputs: Any) -> torch.Tensor:
        """Return each row's logits, or its standardised number."""
        raise NotImplementedError

    def forward(self, inputs: Any) -> Any:
        outputs = self.outputs(inputs).double()
        if self._label is None:
            outputs = outputs.softmax(dim=1)
        else:
            mean, scale = (torch.tensor(each, dtype=torch.float64) for each in self._label)
            outputs = outputs.reshape(-1, 1) * scale + mean
        # A graph cannot refuse a category, and must not guess.
        if (given := inputs.get(CATEGORIES)) is not None:
            unknown = ((given < -1) | (given >= self.sizes)).any(dim=1, keepdim=True)
            outputs = torch.where(unknown, torch.nan, outputs)
        return outputs if self._label is None else outputs[:, 0]


class _NetworkOnATable(OnATable):
    """It makes the inputs as `features` does."""

    mean: torch.Tensor
    scale: torch.Tensor
    owners: torch.Tensor
    codes: torch.Tensor
    indicators: torch.Tensor

    def __init__(self, trainer: TorchTrainer) -> None:
        super().__init__(trainer)
        self.model, self._call = trainer.network.module, trainer.task.call_model
        known, numbers = trainer.statistics, len(self.schema.numbers)
        sizes = list(map(len, self.schema.categories.values()))
        self.keep(
            mean=np.array(known.mean[:numbers], np.float64),
            scale=np.array(known.scale[:numbers], np.float64),
            # For each one-hot input: its column, and the code that sets it.
            owners=np.repeat(np.arange(len(sizes)), sizes),
            codes=np.array([code for size in sizes for code in range(size)], np.int64),
            indicators=np.array(self.schema.indicator_places, np.int64),
        )

    def outputs(self, inputs: Any) -> Any:
        parts = []
        if NUMBERS in inputs:
            standard = ((inputs[NUMBERS] - self.mean) / self.scale).float()
            parts.append(torch.where(standard.isnan(), 0, standard))
        if (given := inputs.get(CATEGORIES)) is not None:
            parts.append((given.index_select(1, self.owners) == self.codes).float())
        if self.schema.indicators:
            parts.append(inputs[NUMBERS].index_select(1, self.indicators).isnan().float())
        return self._call(self.model, torch.cat(parts, dim=1))


def _of_a_table(trainer: TorchTrainer, model: Tensors) -> WholeModel:
    module, known, rng = _NetworkOnATable(trainer), trainer.statistics, np.random.default_rng(0)
    count = len(module.schema.numbers)
    values = rng.normal(known.mean[:count], known.scale[:count], (_ROWS, count))
    return on_a_table(trainer, model, module, values)


def on_a_table(trainer: Trainer, model: Tensors, module: OnATable, values: Array) -> WholeModel:
    """Return the module, to be tried on those numbers beside random categories."""
    schema, known, rows = module.schema, trainer.statistics, len(values)
    sizes = np.array(list(map(len, schema.categories.values())), np.int64)
    codes = np.random.default_rng(0).integers(-1, sizes, (rows, len(sizes)))
    values[-1], codes[-1] = np.nan, -1
    table = Table(values, codes.astype(np.int16), None, None, None, None)
    outputs = trainer.predict(model, [trainer.inputs_of(table, np.arange(rows))])
    given = {NUMBERS: values, CATEGORIES: codes}
    inputs = {name: torch.from_numpy(each) for name, each in given.items() if each.size}
    about = {
        NUMBERS: schema.numbers,
        CATEGORIES: schema.categories,
        **schema.model_dump(exclude={"columns"}),
    }
    if trainer.classes:
        return WholeModel(module.eval(), inputs, {"probabilities": outputs}, about)
    predicted = outputs.flatten() * known.scale[-1] + known.mean[-1]
    return WholeModel(module.eval(), inputs, {"prediction": predicted}, about, known.scale[-1])


def _some_inputs(trainer: TorchTrainer) -> Any:
    task, config = trainer.task, trainer.config
    if not overrides(task, "data"):
        return torch.rand(_ROWS, *task.inputs, generator=torch.Generator().manual_seed(0))
    try:
        with user_traceback(config.task.import_string):
            examples = source_for(config, task).load(0)[0]
            batch = examples.batch(np.resize(np.arange(len(examples)), _ROWS), Statistics())
    except ConfigError as error:
        raise ConfigError(
            f"the inputs' shapes are taken from site 0's data, which cannot be read here: {error}"
        ) from None
    inputs = trainer.network.on_device(batch[0])
    _names(inputs, "input")
    return inputs


def _names(value: Any, kind: str) -> list[str]:
    """Return a name for each tensor in a model's inputs or outputs."""
    leaves = tree_leaves(value)
    if odd := [each for each in leaves if not isinstance(each, torch.Tensor)]:
        raise ConfigError(
            f"the model's {kind}s hold a {type(odd[0]).__name__}, and only tensors can be exported"
        )
    if isinstance(value, Mapping) and len(value) == len(leaves):
        return list(map(str, value))
    return [kind] if len(leaves) == 1 else [f"{kind}_{index}" for index in range(len(leaves))]
