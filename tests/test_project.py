"""The docs' examples run, and a wheel holds everything."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from secagg.engines.environment import quiet_environment
from secagg.reports.auditing import audit
from secagg.runs.results import Summary
from tests.commands import secagg

ROOT = Path(__file__).parent.parent
LARGE_CONFIGS = ("compare", "fashion-mnist", "poisoning", "private")


def output_of(command, folder):
    environment = quiet_environment(folder / "home")
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    return subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=240)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_example_runs(tmp_path):
    (example,) = blocks("README.md", "python")
    assert "7: 'update " in output_of(["python", "-c", example], tmp_path)


def test_the_flower_example_runs_and_the_manual_quotes_it(tmp_path):
    example = ROOT / "examples/flower_app.py"
    assert "slope 3.0" in output_of(["python", example], tmp_path)
    (log,) = tmp_path.glob("runs/*/audit.jsonl")
    assert "whole: 2 rounds" in list(audit(log))[-1]
    quotes = blocks("docs/flower.md", "py")
    for file, quoted in zip((example, ROOT / "examples/numpy_client.py"), quotes, strict=False):
        assert all(line in file.read_text() for line in quoted.splitlines())


@pytest.mark.long
def test_the_tutorial_runs(tmp_path):
    script = re.sub(
        r"(secagg run \S+)", r"\1 --set rounds=1", "".join(blocks("docs/tutorial.md", "sh"))
    )
    shown = output_of(["bash", "-ec", script], tmp_path)
    assert shown.count("at site-3, the column 'mean radius' is far") == shown.count(" is far") == 1
    assert "p(malignant)" in shown and (tmp_path / "model.json").exists()
    assert len((tmp_path / "second.csv").read_text().splitlines()) == 70


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name in LARGE_CONFIGS))
        for name in sorted(path.stem for path in ROOT.glob("configs/*.toml"))
    ],
)
def test_a_shipped_config_trains_a_round(config, tmp_path, request):
    if "fashion-mnist" in (text := (ROOT / f"configs/{config}.toml").read_text()):
        request.getfixturevalue("fashion_mnist")
    if "tpm-emulated" in text and not shutil.which("swtpm"):
        pytest.skip("needs the system packages swtpm and tpm2-tools")
    one_seed = "--set sweep.seeds=[0]" if "[sweep]" in text else ""
    secagg(f"run {config} --engine inprocess --set rounds=1 {one_seed} --out {tmp_path}")
    summaries = [Summary.find(path.parent) for path in tmp_path.rglob("summary.json")]
    assert {(each.status, each.rounds[0].status) for each in summaries} == {("completed",) * 2}
    assert all(len(each.rounds[0].accepted) >= 3 for each in summaries)


def test_a_wheel_holds_every_module_and_config(tmp_path):
    homes = {
        "secagg": "secagg",
        **{name: f"secagg_{name}" for name in ("clients", "server", "configs")},
    }
    for name in homes:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {
        f"{home}/{path.relative_to(tmp_path / name)}"
        for name, home in homes.items()
        for path in (tmp_path / name).rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    assert wanted - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_the_benchmarks_and_fuzzers_import_only_what_exists():
    scripts = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("fuzz/*.py")]
    nodes = [node for script in scripts for node in ast.walk(ast.parse(script.read_text()))]
    ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("secagg")]
    assert ours
    for node in ours:
        exec(ast.unparse(node), {})
