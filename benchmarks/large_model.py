"""The memory of the coordinator and the sites, as a large model trains on the `local` engine.

    python benchmarks/large_model.py [--parameters 400e6] [--sites 4] [--task Deep] [KEY=VALUE ...]

It runs `secagg run` for two rounds under the filter, and reads each process's memory from /proc 50
times a second. The last site attacks. The peer is the same training in a process with only PyTorch.
If the machine's memory or disk runs low, it stops what it has started.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

TASKS = Path(__file__).with_name("large_model_tasks.py")
CONFIG = """
engine = "local"
rounds = 2
sites = {sites}
task = {{ name = "{tasks}:{task}", options = {{ parameters = {parameters} }} }}
training = {{ steps = 2, batch_size = 4, learning_rate = 0.001 }}
aggregation = {{ scheme = "mask", timeout = 3600 }}
filter.rule = "auto"
"""
RESERVE = 2e9  # bytes
PAUSE_SECONDS = 0.02


def memory_of(process):
    """Return its anonymous memory, and the kernel's record of its peak with mapped files."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    return np.array([1024 * int(fields[key].split()[0]) for key in ("RssAnon", "VmHWM")])


def party_of(process):
    """All but the sites counts as the coordinator: its service, the run's worker and the CLI."""
    with suppress(psutil.Error):
        if "site" in (words := process.cmdline()):
            return Path(words[words.index("start") + 1]).name
    return "coordinator"


def peaks_of(command, folder, trace):
    """Run a command, and return the most memory that each party's processes had at one time."""
    peaks, family, began = defaultdict(lambda: np.zeros(2)), {}, time.monotonic()
    hub = {"HF_HOME": str(Path.home() / ".cache/huggingface")}  # the engine has a home of its own
    root = psutil.Popen(command, cwd=folder, env=hub | os.environ | {"TMPDIR": folder})
    try:
        turn = 0
        while root.poll() is None:
            if turn % 25 == 0:
                family = {each: party_of(each) for each in (root, *root.children(recursive=True))}
            now = defaultdict(lambda: np.zeros(2))
            for process, party in family.items():
                with suppress(OSError, KeyError):  # it has ended
                    now[party] += memory_of(process)
            for party, held in now.items():
                peaks[party] = np.maximum(peaks[party], held)
            if trace and turn % 10 == 0:
                held = {party: (each / 1e6).round().tolist() for party, each in now.items()}
                print(f"{time.monotonic() - began:.1f} s, MB: {held}", file=trace, flush=True)
            if min(psutil.virtual_memory().available, psutil.disk_usage(folder).free) < RESERVE:
                sys.exit("the machine's memory or disk has run low: try fewer --parameters")
            turn += 1
            time.sleep(PAUSE_SECONDS)
    finally:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
    if root.returncode:
        sys.exit(f"{command} failed")
    return peaks


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--parameters", type=float, default=400e6)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--task", default="Deep", help=f"a class in {TASKS.name}")
    parser.add_argument("--folder", default="/var/tmp", help="on disk, with room for 30 models")
    parser.add_argument("--trace", type=argparse.FileType("w"), help="a file for the samples")
    parser.add_argument("settings", nargs="*", help="changes to the config")
    options = parser.parse_args()
    size = int(options.parameters)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        config = CONFIG.format(sites=options.sites, tasks=TASKS, task=options.task, parameters=size)
        Path(folder, "large.toml").write_text(config)
        (bare,) = peaks_of([sys.executable, TASKS, options.task, str(size)], folder, None).values()
        command = [Path(sys.executable).with_name("secagg"), "run", "large.toml", "--out=out"]
        began = time.monotonic()
        peaks = peaks_of(command + [f"--set={s}" for s in options.settings], folder, options.trace)
        seconds, model = time.monotonic() - began, Path(folder, "out/model.safetensors").stat()
        summary = json.loads(Path(folder, "out/summary.json").read_text())
        links = Path(folder, "out/links.jsonl").read_text().splitlines()
    for round_, line in zip(summary["rounds"], map(json.loads, links), strict=True):
        way = "long" if any(trip["step"] == "upload" for trip in line["trips"]) else "short"
        took = f"the {way} way in {line['seconds']:.0f} s"
        print(f"round {round_['round']}: {round_['status']} {took}, without {round_['excluded']}")
    last = summary["model_sha256"][:12]
    print(f"the model {last} has {model.st_size / 1e6:,.0f} MB, and all took {seconds:.0f} s")
    print("| Peak, in models | Anonymous | With mapped files |")
    rows = {"the coordinator": peaks.pop("coordinator"), "bare PyTorch": bare}
    rows |= {f"{site}, beyond that": held - bare for site, held in sorted(peaks.items())}
    for name, held in rows.items():
        print(f"| {name} | {held[0] / model.st_size:.2f} | {held[1] / model.st_size:.2f} |")


if __name__ == "__main__":
    main()
