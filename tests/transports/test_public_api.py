"""Outside a deployment secagg needs only Flower's public names. A deployment says what it needs."""

import ast
import json
import subprocess
import sys
from importlib import import_module

import flwr
import pytest
from flwr.app import Error
from flwr.common.constant import ErrorCode

from secagg.engines.local_grid import LocalGrid
from secagg.errors import ConfigError
from secagg.services.flower_runtime.version import SUPPORTED, flower_internals
from secagg.transports.flower.failures import failure_in
from tests.test_project import ROOT

# Public is what these export. They are the packages of Flower's API reference.
PUBLIC = {
    *("flwr", "flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"),
    *("flwr.client", "flwr.common", "flwr.server", "flwr.server.strategy", "flwr.server.workflow"),
    "flwr.simulation",
}
OPTIONAL = {  # each under `suppress(ImportError)`
    "secagg/engines/local_grid.py: flwr.supercore.task_identity.TaskIdentity",
    "secagg/engines/simulation.py: flwr.simulation.ray_transport.ray_actor",
}

# A Flower that has moved all its internals, as far as secagg can see.
HIDDEN = """
import builtins, importlib, json, sys

def hiding(name, globals=None, *rest, real=builtins.__import__, **named):
    ours = (globals or {}).get("__name__", "").startswith("secagg")
    if ours and name.startswith("flwr.") and name not in sys.argv:
        raise ModuleNotFoundError(f"No module named {name!r}")
    return real(name, globals, *rest, **named)

builtins.__import__ = hiding
import secagg
from secagg.cli.main import app

secagg.SecureMod, secagg.SecureStrategy, secagg.SecureWorkflow, secagg.provision("fed", sites=3)
errors = {}
for line in input().split(","):
    try:
        app(line.split(), standalone_mode=False)
    except secagg.SecAggError as error:
        errors[line] = str(error)
print(json.dumps(errors))
"""


def private_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = (each.name for each in node.names)
            yield from (name for name in names if name.startswith("flwr.") and name not in PUBLIC)
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "flwr":
            exported = import_module(node.module).__all__ if node.module in PUBLIC else ()
            yield from (f"{node.module}.{it.name}" for it in node.names if it.name not in exported)


def test_only_a_deployments_runtime_imports_flowers_internals():
    found = {
        f"{path.relative_to(ROOT)}: {name}"
        for folder in ("secagg", "clients", "server", "examples")
        for path in (ROOT / folder).rglob("*.py")
        if path.parent.name != "flower_runtime"
        for name in private_imports(path)
    }
    assert found == OPTIONAL


def test_with_the_internals_gone_only_a_deployments_commands_fail_and_say_why(tmp_path):
    working = ["status fed/coordinator", "token inspect fed/sites/site-0", "org init root --name a"]
    failing = ["coordinator start fed", "site start fed/sites/site-0 --coordinator 127.0.0.1:1"]
    command, lines = [sys.executable, "-c", HIDDEN, *PUBLIC], ",".join(working + failing)
    shown = subprocess.check_output(command, cwd=tmp_path, input=lines, text=True, timeout=240)
    errors = json.loads(shown.splitlines()[-1])
    assert list(errors) == failing
    assert all(f"needs Flower {SUPPORTED}" in error for error in errors.values())


@pytest.mark.parametrize("version", ["1.43.0", f"{SUPPORTED}0.0"])
def test_a_deployment_refuses_a_flower_whose_internals_it_does_not_know(monkeypatch, version):
    monkeypatch.setattr(flwr, "__version__", version)
    with pytest.raises(ConfigError, match=f"needs Flower {SUPPORTED}, and this is {version}"):
        flower_internals().__enter__()
    assert f"flwr=={SUPPORTED}.*" in (ROOT / "constraints.txt").read_text()


def test_the_inprocess_engine_says_so_if_flower_makes_it_no_message(monkeypatch):
    monkeypatch.setattr("flwr.supercore.task_identity.TaskIdentity._run_id", None)
    monkeypatch.setitem(sys.modules, "flwr.supercore.task_identity", None)
    with pytest.raises(ConfigError, match=f"`inprocess` engine needs Flower {SUPPORTED}"):
        LocalGrid(None, 1)


def test_flowers_code_for_a_node_that_is_gone_is_the_one_that_we_know():
    assert failure_in(Error(ErrorCode.NODE_UNAVAILABLE)).reason == "vanished"
