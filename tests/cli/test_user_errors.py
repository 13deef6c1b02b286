"""What a newcomer is told: the help, and the errors for ordinary slips."""

import re
from pathlib import Path

import pytest
from flwr.serverapp.strategy import FedAvg
from typer.main import get_command

import secagg as library
from secagg.cli.main import app
from secagg.cli.running import _default_out
from tests.commands import secagg


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def commands(group):
    for command in group.commands.values():
        yield from commands(command) if hasattr(command, "commands") else [command]


def test_every_argument_and_option_has_its_help():
    every = [(each, param) for each in commands(get_command(app)) for param in each.params]
    assert len(every) > 50
    assert [(each.name, param.name) for each, param in every if not param.help] == []


def test_it_says_its_version_and_whether_it_was_compiled(monkeypatch):
    monkeypatch.setattr("secagg.compiled.tensors", None)
    assert re.fullmatch(r"secagg [\d.]+, with NumPy alone\n", secagg("--version"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("init site-0.csv", "site-0.csv is a file"),
        ("predict . site-0.csv", "there is no model.safetensors"),
        ("run tabular --set data.path=site-0.csv --set data.label=outcom", 'mean "outcome"'),
        ("run tabular --set data.split=own --set data.path=site-{site}.csv", "from 0 to 4"),
        ("run starter --set task.name=secagg.training.task:Tusk", "has no class 'Tusk'$"),
        ("run starter --set task.options.widht=3", "'widht'; MyTask takes width$"),
        ("run quickstart --set attack.name=flip", "nothing named 'flip'"),
    ],
)
def test_a_slip_is_named_and_leaves_no_run(line, cause):
    Path("site-0.csv").write_text("age,outcome\n1,ill\n2,well\n")
    with pytest.raises(library.SecAggError, match=cause):
        secagg(line + " --engine inprocess" * line.startswith("run"))
    assert list(Path().glob("runs/*")) == []


@pytest.mark.parametrize("kept", ["summary.json", "secagg-state", "sweep.json"])
def test_resume_passes_over_a_later_folder_with_no_run_in_it(kept):
    begun, later = (Path("runs", f"study-20260101-00000{second}") for second in (0, 1))
    for folder, name in ((begun, kept), (later, "engine.log")):
        folder.mkdir(parents=True)
        (folder / name).touch()
    assert _default_out("study", resume=True) == begun


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: library.provision(4), "folder: must be a path"),
        (lambda: library.SecureMod(None), "folder: must be a path"),
        (lambda: library.SecureStrategy(FedAvg(), "fed", audit=True), "audit: must be a path"),
        (lambda: library.InMemoryFederation(filter=None), 'for no filter, give "none"'),
    ],
)
def test_a_wrong_argument_is_named(call, cause):
    with pytest.raises(library.SecAggError, match=cause):
        call()
