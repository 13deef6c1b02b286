"""`secagg export`: rebuild a run's model, write it, and keep the file only if it predicts alike."""

import logging
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from secagg.config.schema import Config
from secagg.errors import ConfigError, SecAggError, logger
from secagg.export.adapters import has_adapters, write_adapters
from secagg.export.booster import write_booster
from secagg.export.graphs import Run, write_onnx, write_program
from secagg.export.trees import whole_forest
from secagg.export.whole_model import WholeModel, whole_model
from secagg.storage.model_file import RESOLVED
from secagg.tensors.layout import Tensors
from secagg.training.predict import rebuild, trained_card
from secagg.training.torch_trainer import TorchTrainer
from secagg.training.trainer import WEIGHTED, Trainer
from secagg.training.trees.trainer import TreeTrainer
from secagg.validation import as_config_error

_WRITERS = {"onnx": write_onnx, "torch": write_program}
_NEEDS = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "torch": (), "xgboost": ("xgboost",)}
_ROUNDING = 1e-4  # of the largest output: another order of sums, through a deep network


def export(model_path: Path, form: str, out: Path, config: Config | None) -> str:
    """Write the model to `out` in that format, and return a line that says what was written.

    `config` is the run's, and is needed if the run had a task of its own.
    """
    if missing := [name for name in _NEEDS[form] if not find_spec(name)]:
        package = form if form == "xgboost" else "'secagg[export]'"
        raise ConfigError(f"--format {form} needs {' and '.join(missing)}: pip install {package}")
    card = trained_card(model_path)
    if config is None and "table" not in card and not card.get("task"):
        config = _shipped_network(model_path)
    trainer, model = rebuild(model_path, config)
    if card.get("weighted"):
        logger.warning("secagg: %s", WEIGHTED)
    with _staged(out) as path, _exporter(form):
        if isinstance(trainer, TreeTrainer):
            whole = whole_forest(trainer, model)
            write = _WRITERS.get(form) or partial(write_booster, trainer, model)
            return _outcome(whole, write(whole, path))
        network = _on_cpu(trainer, model, form)
        if form == "torch" and "table" not in card and has_adapters(network.network.module):
            return f"adapters for PEFT, on {write_adapters(network.network.module, path, out)}"
        whole = whole_model(network, model)
        return _outcome(whole, _WRITERS[form](whole, path))


def _on_cpu(trainer: Trainer, model: Tensors, form: str) -> TorchTrainer:
    """Return the trainer with the model in its network. On a GPU, the file would need one."""
    if not isinstance(trainer, TorchTrainer):
        raise ConfigError("only a PyTorch model or trees can be exported")
    if form not in _WRITERS:
        raise ConfigError(f"--format {form} is for trees, and this is a network: use onnx or torch")
    trainer.network.device = torch.device("cpu")
    trainer.network.module.cpu()
    trainer.network.evaluating(model)
    return trainer


def _outcome(whole: WholeModel, run: Run) -> str:
    difference = _checked_difference(whole, run)
    return (
        f"from {' and '.join(whole.input_names)} to {' and '.join(whole.expected)}; "
        f"on trial inputs it is within {difference:.1g} of secagg"
    )


def _shipped_network(model_path: Path) -> Config:
    """Return a config for a run with no task of its own. It names no code, wherever it is from."""
    try:
        run = tomllib.loads(model_path.with_name(RESOLVED).read_text("utf-8"))
        settings = {"data": run["data"], "model": {"hidden": run["model"]["hidden"]}}
    except (OSError, ValueError, LookupError, TypeError):
        raise ConfigError(
            f"{model_path} does not say what network it is for: give the run's --config. "
            "A Flower app's model is its own state dict, which safetensors loads"
        ) from None
    with as_config_error(f"{RESOLVED}: "):
        return Config.model_validate(settings)


def _checked_difference(whole: WholeModel, run: Run) -> float:
    """Return how far the file's outputs are from secagg's, in batches unlike the traced one."""
    floats = [each for each in whole.module.parameters() if each.is_floating_point()]
    narrowest = max((torch.finfo(each.dtype).eps for each in floats), default=0)
    worst = 0.0
    for (name, wanted), found in zip(whole.expected.items(), run(whole.inputs), strict=True):
        size = max(whole.unit, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        tolerance = max(_ROUNDING, 16 * narrowest) * size
        if found.shape != wanted.shape or not np.allclose(found, wanted, 0, tolerance, True):
            raise ConfigError(
                f"the exported model gives another {name} than secagg does, so it was not kept: "
                "in eval mode the model must not be random, or depend on Python's own state"
            )
        finite = np.isfinite(wanted)
        worst = max(worst, np.abs(found[finite] - wanted[finite]).max(initial=0))
    return worst


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Give a path to write to. What is written beside it moves into place if all goes well."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=out.parent) as folder:
        yield Path(folder) / out.name
        written = list(Path(folder).iterdir())
        if taken := [each.name for each in written if (out.parent / each.name).exists()]:
            raise ConfigError(f"{out.parent / taken[0]} already exists: choose another --out")
        for each in written:
            each.rename(out.parent / each.name)


@contextmanager
def _exporter(form: str) -> Iterator[None]:
    """Keep the exporters' chatter off the screen, and turn their failure into a short error."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (SecAggError, OSError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        text = str(cause).strip().split("\n\n")[0][:1000]
        raise ConfigError(
            f"this model cannot be exported as {form}: {type(cause).__name__}: {text}"
        ) from None
    finally:
        logging.disable(logging.NOTSET)
