"""Each role works with only the packages of its image, and so does the trial in the manual."""

import json
import re
import runpy
import socket
import subprocess
import sysconfig
import venv
from contextlib import ExitStack
from functools import cache
from importlib import metadata
from itertools import product, starmap
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from secagg.engines.environment import quiet_environment
from secagg.identity.evidence import software_evidence
from secagg.identity.tpm_emulator import Authority
from secagg.storage.party_folder import update_policy
from tests.commands import agree, enrol_everyone, secagg
from tests.identity.makers import raw
from tests.services.hosts import eventually, kill

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(str(ROOT / "containers/requirements.py"))
OURS = {"secagg": "secagg", **{f"secagg_{n}": n for n in ("clients", "server", "configs")}}


@cache
def installed_with(requirement, extra=""):
    """Return the distributions that pip would install for it."""
    wanted = Requirement(requirement)
    if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
        return set()
    needs = product(metadata.requires(wanted.name) or (), ("", *wanted.extras))
    return {wanted.name}.union(*starmap(installed_with, needs))


@cache
def top_level(distribution):
    record = metadata.distribution(distribution).read_text("RECORD")
    return set(re.findall("^[^/,]+", record, re.MULTILINE)) - {"..", "__pycache__"}


class Image:
    """A virtual environment with links to one role's packages, and to no other."""

    def __init__(self, folder, role):
        venv.create(folder, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        links = {name: ROOT / source for name, source in OURS.items()}
        installed = Path(sysconfig.get_path("purelib"))
        links |= {each.name: each for each in installed.glob("secagg-*.dist-info")}
        for name in set().union(*map(installed_with, SCRIPT["requirements"](role))):
            links |= {top: installed / top for top in top_level(name)}
        for name, target in links.items():
            (packages / name).symlink_to(target)
        self._python = folder / "bin/python"
        self._environment = quiet_environment(folder / "home") | {"PYTHONPATH": ""}

    def has(self, module):
        probe = f"import importlib.util as u; print(u.find_spec({module!r}) is not None)"
        return b"True" in subprocess.check_output([self._python, "-Ic", probe])

    def start(self, line, folder, stack):
        with (folder / "output").open("a") as output:
            process = self._open(line, folder, stdout=output, stdin=subprocess.DEVNULL)
        stack.callback(kill, process)

    def run(self, line, folder):
        """Answers yes to any question."""
        process = self._open(line, folder, stdout=subprocess.PIPE, stdin=subprocess.PIPE)
        said, _ = process.communicate("y\n", timeout=300)
        assert process.returncode == 0, said
        return said

    def _open(self, line, folder, **streams):
        return subprocess.Popen(
            [self._python, "-P", "-m", "secagg.cli.main", *line.split()],
            cwd=folder,
            env=self._environment,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            start_new_session=True,
            **streams,
        )


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return {role: Image(tmp_path_factory.mktemp(role), role) for role in SCRIPT["LEFT_OUT"]}


def greeting(folder, words):
    """Wait for a service's line with these words."""

    def found():
        said = (folder / "output").read_text()
        assert not re.search("Traceback|^error: ", said, re.MULTILINE), said
        return re.search(f".*{words}.*", said)

    return eventually(found)[0]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_each_image_lacks_what_its_role_never_imports(images):
    heavy = ("ray", "torch", "flwr", "pandas", "sklearn")
    held = {role: [name for name in heavy if image.has(name)] for role, image in images.items()}
    training = list(heavy[1:])
    assert held == {"coordinator": training, "site": training, "referee": [], "issuer": []}


def test_the_referees_image_can_load_the_commands_of_the_board(images, tmp_path):
    for command in ("approve", "show", "cancel"):
        process = images["referee"]._open(f"job {command}", tmp_path, stdout=subprocess.PIPE)
        said, _ = process.communicate(timeout=300)
        assert said.startswith("error: ") and "Traceback" not in said, said


def test_the_issuers_image_signs_a_plan_checks_a_certificate_and_gives_a_token(
    images, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    issuer, maker = images["issuer"], Authority.create(tmp_path)
    Path("ek.der").write_bytes(raw(maker.endorse(maker.key.public_key())))
    assert "would accept" in issuer.run(f"issuer check ek.der --root {maker.path}", tmp_path)
    enrol_everyone()
    agree()
    assert "Sign this plan" in issuer.run("plan sign east-root plan.json", tmp_path)
    Path("references.toml").write_text(
        f'[members.east]\nkind = "software"\nmeasurements = ["{software_evidence().measurement}"]'
    )
    with ExitStack() as stack:
        serve = "issuer serve east-root --references references.toml --listen 127.0.0.1:0"
        issuer.start(serve, tmp_path, stack)
        address = greeting(tmp_path, "listening on").split()[-1]
        update_policy(Path("east"), attestation={"issuer": address})
        before = Path("east/token.json").read_text()
        secagg("token renew east")
    assert Path("east/token.json").read_text() != before
    assert "west would accept it" in secagg("token inspect east --at west")


@pytest.mark.long
def test_the_trial_trains_a_model_with_each_role_in_its_own_image(images, tmp_path):
    services = yaml.safe_load((ROOT / "containers/compose.yaml").read_text())["services"]
    manual = (ROOT / "docs/containers.md").read_text()
    # Here all share one loopback, so each port of the trial becomes a free one.
    ports = {port: free_address() for port in ("9092", "9460", "9470")}
    image_of = {
        name: images[service["build"]["args"][0].removeprefix("ROLE=")]
        for name, service in services.items()
    }

    def up(name, invitation="", options=""):
        line = services[name]["command"].replace("${INVITATION:-}", "INVITATION")
        line = re.sub(r"\S+:(\d+)", lambda found: ports[found[1]], line)
        (tmp_path / name).mkdir()
        line = f"{line.replace('INVITATION', invitation)} {options}"
        image_of[name].start(line, tmp_path / name, stack)

    def execute(name, line):
        return image_of[name].run(line, tmp_path / name)

    with ExitStack() as stack:
        up("coordinator", options=f"--listen {ports['9092']} --metrics 127.0.0.1:0")
        greeting(tmp_path / "coordinator", "listening on")
        invitation = execute("coordinator", "invite").strip()
        others = [name for name in services if name != "coordinator"]
        for name in others:
            up(name, invitation)
        for name in others:
            greeting(tmp_path / name, "has joined")
        execute(*re.search(r"compose exec (\w+) secagg (job propose .*)", manual).groups())
        for name in re.search(r"for party in (.*); do", manual)[1].split():
            execute(name, "job approve")
        eventually(lambda: len(list(tmp_path.glob("*/site/models/**/*.safetensors"))) == 3, 300)
        assert "vouched for" in execute("referee", "status referee")
        (summary,) = tmp_path.glob("coordinator/results/*/summary.json")
        rounds = json.loads(summary.read_text())["rounds"]
    assert [each["accepted"] for each in rounds] == [["east", "north", "south"]] * 3
    assert rounds[-1]["metrics"]["accuracy"] > 0.8
