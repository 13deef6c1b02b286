"""`secagg run --ray` on two real Ray nodes, each in a network namespace of its own."""

import json
import os
import secrets
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from secagg import SecAggError
from secagg.engines.switches import RAY_BEYOND_LOOPBACK
from tests.commands import secagg
from tests.services.hosts import HUB_ADDRESS, Host, eventually

ADDRESS = f"{HUB_ADDRESS}:6379"
NODES = {"head": HUB_ADDRESS, "second": "10.9.1.2"}
CONFIG = (
    'sites = 4\nrounds = 1\nfilter.rule = "none"\ntraining.steps = 1\ntask.name = "own.py:Own"\n'
)
TASK = """
import os, pathlib, time, secagg

class Own(secagg.Task):
    def optimizer(self, parameters, learning_rate):
        if node := os.environ.get("NODE"):  # wait until both nodes are training at once
            pathlib.Path("trained", node).touch()
            while len(os.listdir("trained")) < 2:
                time.sleep(0.1)
"""


def node_script(name, options):
    """The folder `unshared` is another one on each node."""
    return (
        "exec unshare --mount sh -ec 'mount -t tmpfs none ../head/unshared; cd /; "
        f"NODE={name} exec ray start --block --num-cpus=1 --object-store-memory=100000000 "
        f"--node-ip-address={NODES[name]} {options}'"
    )


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("needs root, to make network namespaces")
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
    (home / ".ray").mkdir()
    (home / ".ray/auth_token").write_text(secrets.token_hex())
    variables = {"HOME": str(home), "RAY_AUTH_MODE": "token", RAY_BEYOND_LOOPBACK: "1"}
    with ExitStack() as stack:
        # Ray leaves its address here, and any other Ray that found it would try to join.
        variables["RAY_TMPDIR"] = stack.enter_context(TemporaryDirectory())
        head, second = (Host(home / name, stack, **variables) for name in NODES)
        head.run(f"ip address add {HUB_ADDRESS}/32 dev lo; mkdir unshared")
        second.wire_to(head, 1)
        (head.folder / "own.py").write_text(TASK)
        (head.folder / "run.toml").write_text(CONFIG)
        for host, options in (
            (head, "--head --include-dashboard=false"),
            (second, f"--address={ADDRESS}"),
        ):
            host.start(node_script(host.folder.name, options))
            eventually(lambda host=host: "block forever" in host.output(), 300)
        yield head


@pytest.fixture
def here(head, monkeypatch):
    monkeypatch.chdir(head.folder)
    head.run("rm -rf trained; mkdir trained")


def model_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())["model_sha256"]


@pytest.mark.long
def test_sites_spread_over_two_nodes_train_the_same_model_as_in_one_process(head, here):
    head.run(f"secagg run run.toml --ray {ADDRESS} --out spread")
    assert {path.name for path in Path("trained").iterdir()} == NODES.keys()
    secagg("run run.toml --engine inprocess --out alone")
    assert model_of("spread") == model_of("alone")


@pytest.mark.long
def test_a_sweeps_runs_go_side_by_side(head, here):
    shown = head.run(f"secagg run run.toml --ray {ADDRESS} --set sweep.seeds=[0,1] --out sweep")
    assert shown.count(": done") == 2
    assert {path.name for path in Path("trained").iterdir()} == NODES.keys()
    assert model_of("sweep/all/seed-0") != model_of("sweep/all/seed-1")
    assert len(Path("sweep/results.csv").read_text().splitlines()) == 3


def test_a_folder_that_the_nodes_do_not_share_is_named_before_the_run_begins(head, here):
    shown = head.run(f"secagg run run.toml --ray {ADDRESS} --out unshared/run", status=1)
    assert f"does not see {head.folder}/unshared/run: the nodes must share" in shown
    assert [path.name for path in Path("unshared/run").iterdir()] == ["engine.log"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--ray ray://head:10001", "expected HOST:PORT"),
        ("--ray local --engine inprocess", "leave out --engine inprocess"),
        ("--ray local --set sweep.values.engine=['local']", "can set no engine"),
    ],
)
def test_what_cannot_run_on_ray_is_refused(tmp_path, options, cause):
    with pytest.raises(SecAggError, match=cause):
        secagg(f"run quickstart --out {tmp_path} {options}")
