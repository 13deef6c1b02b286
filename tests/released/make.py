"""Write the archives into the folder given. Run it with commit 278bcb7 installed, and no other.

The imports are those of that commit. Every key in an archive is a test key.
"""

import json
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from flower_app import run_a_round

from secagg import provision
from secagg.experiments.local_grid import LocalGrid

SMALL = "--engine inprocess --set sites=4 --set model.hidden=[] --set rounds=3"
ORGANISATIONS = ("north", "east", "west")
# Each run is killed in its second round of training, once the coordinator has stored that reply.
KILLED = {
    "masks": (
        "quickstart",
        "unmask/site-0",
        "--set strategy.name=FedAdam --set filter.quarantine.strikes=2",
    ),
    "table": ("tabular", "upload/site-1", "--set sites=3 --set strategy.name=FedProx"),
    "ckks": ("ckks", "judge/referee", "--set sites=3 --set attack.count=0"),
}
KILLING = """
import os, signal, sys
from secagg.cli.main import main

reply, replace = sys.argv.pop(1), os.replace

def replace_and_die(source, target):
    replace(source, target)
    if str(target).endswith(f"run/round/{reply}") and os.path.exists("run/summary.json"):
        os.kill(os.getpid(), signal.SIGKILL)

os.replace = replace_and_die
main()
"""


def secagg(line):
    command = [sys.executable, "-m", "secagg.cli.main", *line.split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def printed(*lines):
    return {"printed": {line: secagg(line) for line in lines}}


def provisioned():
    arguments = {"sites": 3, "referee": True, "weights": [20, 20, 20]}
    folder = provision("fed", **arguments)
    run_a_round(LocalGrid, folder, [folder] * 3)
    status = [f"status fed/{each}" for each in ("sites/site-0", "referee", "roots/site-0")]
    return {"arguments": arguments, **printed(*status, "token inspect fed/sites/site-0")}


def deployment():
    for name in ORGANISATIONS:
        secagg(f"org init {name}-root --name {name}")
        secagg(f"site init {name} --name {name} --org {name}.bulletin.json")
        secagg(f"org enrol {name}-root {name}.request.json --weight 20")
    secagg("site init lost --name lost --org west.bulletin.json")
    secagg("org enrol west-root lost.request.json")
    secagg("org revoke west-root lost")
    secagg("coordinator init hub --org north.bulletin.json")
    secagg("org enrol north-root coordinator.request.json")
    bulletins = " ".join(f"{name}.bulletin.json" for name in ORGANISATIONS)
    secagg(f"plan propose local {bulletins} --set attack.count=0 --set rounds=2")
    for name in ORGANISATIONS:
        secagg(f"plan sign {name}-root plan.json --yes")
    for folder in ("hub", *ORGANISATIONS):
        secagg(f"accept {folder} {bulletins}")
    status = [f"status {each}" for each in ("hub", "east", "west-root")]
    return printed(*status, "token inspect hub", "token inspect east/token.json --at hub")


def finished():
    secagg(f"run quickstart {SMALL} --set rounds=2 --out run")
    return printed("audit verify run --receipts run/receipts")


def killed(config, reply, settings):
    line = f"run {config} {SMALL} {settings}"
    command = [sys.executable, "-c", KILLING, reply, *line.split(), "--out", "run"]
    assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode == -signal.SIGKILL
    shutil.rmtree("run/secagg-state/federation/roots")  # large, and a run never reads them again
    shutil.copytree("run", "copy")
    secagg(f"{line} --out copy --resume")
    Path("resumed").mkdir()
    for name in ("summary.json", "model.safetensors"):
        shutil.copy(Path("copy", name), "resumed")
    shutil.rmtree("copy")
    return {"command": line}


def tables():
    """Made-up patients, with a category and empty cells."""
    rng, rows = np.random.default_rng(0), []
    for index in range(160):
        age, dose, ward = rng.integers(20, 90), rng.uniform(0, 5), rng.choice(["a", "b", "c"])
        days = age / 10 - dose + 2 * (ward == "c") + rng.normal()
        cells = (age, f"{dose:.2f}" if index % 9 else "", ward, f"{days:.1f}")
        rows.append(",".join(map(str, (*cells, "long" if days > 4 else "short"))))
    Path("all.csv").write_text("\n".join(["age,dose,ward,days,stay", *rows, ""]))
    Path("new.csv").write_text("ward,id,dose,age\na,p1,0.5,81\nc,p2,,45\nb,p3,4.75,23\n")
    for label, other, kind in (("stay", "days", "class"), ("days", "stay", "number")):
        data = f'path=all.csv label={label} drop=["{other}"] predict={kind}'
        settings = " ".join(f"--set data.{each}" for each in data.split())
        secagg(f"run tabular {SMALL} --set model.hidden=[4] {settings} --out run")
        Path(kind).mkdir()
        shutil.copy("run/model.safetensors", kind)
        shutil.rmtree("run")
        secagg(f"predict {kind} new.csv --out {kind}/predictions.csv")
    Path("all.csv").unlink()
    return {}


def without_the_host(member):
    if Path(member.name).name in ("engine.log", "versions.json", "tensorboard", "report.html"):
        return None
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def write_archive(path, make, *arguments):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        facts = make(*arguments) | {"made": int(time.time())}
        Path("facts.json").write_text(json.dumps(facts, indent=2))
        with tarfile.open(path, "w:xz") as archive:
            for each in sorted(Path().iterdir()):
                archive.add(each, filter=without_the_host)


def main(folder):
    for make in (provisioned, deployment, finished, tables):
        write_archive(folder / f"{make.__name__}.tar.xz", make)
    for name, arguments in KILLED.items():
        write_archive(folder / f"killed-{name}.tar.xz", killed, *arguments)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
