"""The commands that begin a project, and that use its model."""

from enum import StrEnum
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from secagg.config.loading import find_config, load_config, load_reading
from secagg.errors import ConfigError
from secagg.storage.disk import write_public
from secagg.storage.model_file import MODEL

_STARTER = {"starter.toml": "experiment.toml", "starter_task.py": "my_task.py"}
_Results = Annotated[Path, typer.Argument(metavar="DIR", help="It holds model.safetensors.")]
_OwnConfig = Annotated[
    str | None, typer.Option(help="The run's config, if it names a task of your own.")
]


class Format(StrEnum):
    ONNX = "onnx"
    TORCH = "torch"
    XGBOOST = "xgboost"


def init(folder: Annotated[Path, typer.Argument(help="Where to write.")] = Path()) -> None:
    """Write a commented config and task to start from."""
    if taken := [folder / name for name in _STARTER.values() if (folder / name).exists()]:
        raise ConfigError(f"{taken[0]} already exists: choose another folder")
    if folder.is_file():
        raise ConfigError(f"{folder} is a file: name a folder to write to")
    folder.mkdir(parents=True, exist_ok=True)
    for shipped, name in _STARTER.items():
        text = (resources.files("secagg_configs") / shipped).read_bytes()
        write_public(folder / name, text.replace(b"starter_task.py", b"my_task.py"))
    print(f"wrote {' and '.join(_STARTER.values())}; next: secagg run {folder / 'experiment.toml'}")


def predict(
    folder: _Results,
    file: Annotated[Path, typer.Argument(help="A table with the model's columns, in any order.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where predictions go.", show_default="NAME-predictions.csv"
        ),
    ] = None,
    config: _OwnConfig = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="data.reading.KEY=VALUE", help="How the table was saved."),
    ] = None,
) -> None:
    """Write a model's predictions for a new table."""
    out = out or Path(f"{file.stem}-predictions.csv")
    model = _model_in(folder, out)
    settings = load_config(find_config(config)) if config else None
    from secagg.training.predict import predict

    rows = predict(model, file, out, settings, load_reading(overrides or ()))
    print(f"wrote {rows:,} rows to {out}")


def export(
    folder: _Results,
    form: Annotated[Format, typer.Option("--format", help="What will run the model.")],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="NAME.onnx, NAME.pt2, NAME.json, or a folder for LoRA's adapters."
        ),
    ],
    config: _OwnConfig = None,
) -> None:
    """Write a whole model that runs without secagg."""
    model = _model_in(folder, out)
    settings = load_config(find_config(config)) if config else None
    from secagg.export.exporting import export

    print(f"wrote {out}: {export(model, form.value, out, settings)}")


def _model_in(folder: Path, out: Path) -> Path:
    """Return the model's file, once it is clear that `out` replaces nothing."""
    if out.exists():
        raise ConfigError(f"{out} already exists: choose another file with --out")
    model = folder / MODEL if folder.is_dir() else folder
    if not model.exists():
        raise ConfigError(f"there is no {model}: give the folder of a run's results")
    return model
