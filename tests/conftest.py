import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from secagg import compiled
from secagg.engines.switches import SWITCHES, spare_the_collector

os.environ.update(SWITCHES)  # before anything imports Flower
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # tests already run side by side
# On a busy machine, Ray would give up on its own processes.
os.environ.update(RAY_raylet_start_wait_time_s="180", RAY_agent_register_timeout_ms="180000")
os.environ.update(RAY_worker_niceness="0")  # or its workers starve beside the other tests
spare_the_collector()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def fashion_mnist():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("needs the system package dataset-fashion-mnist")
    return folder


@pytest.fixture(params=["compiled", "numpy"])
def either_kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(compiled, "tensors", None)
        monkeypatch.setattr(compiled, "field", None)
    elif not (compiled.tensors and compiled.field):
        pytest.skip("needs the compiled kernels")


@pytest.fixture
def seeded_scheme(request, monkeypatch):
    """Each scheme whose sum is opened by seeds, as the simulator's default."""
    monkeypatch.setattr("tests.simulator.Simulator.scheme", request.param)
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"nothing may skip in CI: {report.longrepr}"
    return report


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that the others run beside them."""
    items.sort(key=lambda item: item.path.name not in ("test_manual.py", "test_deployment.py"))
