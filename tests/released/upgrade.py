"""The upgrade in docs/operations.md, tried on a run that an earlier release began.

Run it as root: `python -m tests.released.upgrade OLD FOLDER [KEY=VALUE ...]`. OLD is that release's
`secagg` command, FOLDER is made for the parties and their log, and the rest changes the config.
"""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.services.hosts import Host, eventually

SITES = ("north", "east", "south", "west")
SERVICES = {
    "hub": "coordinator start hub",
    "judge": "referee serve judge",
    **{site: f"site start {site} --coordinator 127.0.0.1:9092" for site in SITES},
}
SUBMIT = "submit hub --out results --referee 127.0.0.1:9460 --resume"


def agree(host, old, settings):
    script = [f"{old} org init {name}-root --name {name}" for name in (*SITES, "judge")]
    for site in SITES:
        script += [
            f"{old} site init {site} --name {site} --org {site}.bulletin.json",
            f"{old} org enrol {site}-root {site}.request.json",
        ]
    for role, folder, owner in (("coordinator", "hub", "north"), ("referee", "judge", "judge")):
        script += [
            f"{old} {role} init {folder} --org {owner}.bulletin.json",
            f"{old} org enrol {owner}-root {role}.request.json",
        ]
    settings = ["rounds=100", "attack.count=0", "aggregation.referee=true", *settings]
    script.append(f"{old} plan propose local *.bulletin.json --set {' --set '.join(settings)}")
    script += [f"{old} plan sign {name}-root plan.json --yes" for name in (*SITES, "judge")]
    script += [f"{old} accept {folder} *.bulletin.json" for folder in SERVICES]
    host.run("\n".join(script))


def main(old, folder, *settings):
    with ExitStack() as stack:
        host = Host(Path(folder).absolute(), stack)
        summary = host.folder / "results/summary.json"

        def rounds():
            return json.loads(summary.read_text())["rounds"] if summary.exists() else []

        def await_whole_round(news):
            done = len(rounds()) + 1
            eventually(lambda: any(not each["excluded"] for each in rounds()[done:]), 300)
            print(f"round {len(rounds())} has every site, {news}", flush=True)

        def stop(process):
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:  # as the first release's coordinator sometimes does
                process.kill()

        def start(release, name):
            listening = host.output().count("listening on")
            process = host.start(f"exec {release} {SERVICES[name]}")
            if name not in SITES:
                eventually(lambda: host.output().count("listening on") > listening)
            return process

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no service is left
        agree(host, old, settings)
        running = {name: start(old, name) for name in SERVICES}
        run = host.start(f"exec {old} {SUBMIT}")
        await_whole_round("all on the earlier release")
        for name in SERVICES:
            if name == "hub":
                stop(run)
            stop(running[name])
            running[name] = start("secagg", name)
            if name == "hub":
                run = host.start(f"exec secagg {SUBMIT}")
            await_whole_round(f"with {name} upgraded")
        assert run.wait() == 0, host.output()
        assert {each["status"] for each in rounds()} == {"completed"}
        model = (host.folder / "results/model.safetensors").read_bytes()
        for site in SITES:
            (own,) = host.folder.glob(f"{site}/models/*/model.safetensors")
            assert own.read_bytes() == model
        receipts = " ".join(f"--receipts {site}/receipts.jsonl" for site in SITES)
        trust = "$(printf ' --trust %s' *.bulletin.json)"
        print(host.run(f"secagg audit verify results {receipts} {trust}").splitlines()[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
