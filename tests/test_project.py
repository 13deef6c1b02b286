"""The docs' examples run, and a wheel holds everything."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from secagg.experiments.environment import quiet_environment
from secagg.training.auditing import audit

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("page", "output"), [("README.md", "7: 'update "), ("docs/flower.md", "5.0\n")]
)
def test_the_example_runs(page, output, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    environment = quiet_environment(tmp_path / "home")
    command = [sys.executable, "example.py"]
    assert output in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    if "audit=" in example:
        assert "whole: 2 rounds" in list(audit(tmp_path / "results"))[-1]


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
