"""A long job in which a site, the coordinator, the referee and an issuer each fail in three ways.

Run it as root, with `python -m benchmarks.outages FOLDER`. Each party has a network namespace of
its own, and its folder and log stay under FOLDER. The exit status says whether all was well.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from secagg.identity.evidence import software_evidence
from tests.services.hosts import Host, eventually

SITES = ("north", "east", "south", "west")
ADDRESSES = {name: f"10.9.{n}.2" for n, name in enumerate(("hub", "judge", "issuer", *SITES), 1)}
VICTIMS = {
    "a site": "west",
    "the coordinator": "hub",
    "the referee": "judge",
    "an issuer": "issuer",
}
FAULTS = {"killed": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "cut off": None}
CUT_SECONDS = 45  # longer than a node's heartbeats allow, and than a request's own timeout
PATIENCE = 500  # in seconds; below the run's timeout, so that waiting that out is a failure
REFEREE, ISSUER = f"{ADDRESSES['judge']}:9460", f"{ADDRESSES['issuer']}:9461"


class Federation:
    """Four sites, a coordinator, a referee, and the issuer of east's tokens, around one router."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.router = Host(folder / "router", stack)
        self.router.run(
            "echo 1 > /proc/sys/net/ipv4/ip_forward; ip route add blackhole 10.9.0.0/16"
        )
        self.at = {name: Host(folder / name, stack) for name in ADDRESSES}
        for number, host in enumerate(self.at.values(), 1):
            host.wire_to(self.router, number)
            host.run(f"ip route add default via 10.9.{number}.1")
        self.commands: dict[str, str] = {}
        self.services: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: str | None = None) -> None:
        self.commands[name] = command or self.commands[name]
        self.services[name] = self.at[name].start(f"exec secagg {self.commands[name]}")

    def stop(self, name: str, how: signal.Signals) -> None:
        os.killpg(self.services[name].pid, how)  # its children too, as a service manager does
        self.services[name].wait(60)

    def expecting(self, name: str, words: str) -> Callable[[], object]:
        """Return a function that waits until the party logs these words once more than so far."""
        before = self.at[name].output().count(words)
        return lambda: eventually(lambda: self.at[name].output().count(words) > before, PATIENCE)

    def begin_job(self, settings: str) -> None:
        listening = self.expecting("hub", "coordinator listening")
        self.start("hub", f"host --name hub --address {ADDRESSES['hub']}:9092 --referee {REFEREE}")
        listening()
        invitation = (self.at["hub"].folder / "coordinator/invitation.txt").read_text().strip()
        joined = [self.expecting(name, "has joined") for name in (*SITES, "judge")]
        self.start("judge", f"join {invitation} --name judge --referee {REFEREE}")
        joined[-1]()
        for name in SITES:
            self.start(name, f"join {invitation} --name {name}")
        for wait in joined:
            wait()
        self._start_issuer()
        self.at["hub"].run(f"secagg job propose local {settings}")
        for name in ("hub", "judge", *SITES):
            self.at[name].run("secagg job approve")

    def _start_issuer(self) -> None:
        measurement = software_evidence().measurement
        references = f'[members."*"]\nkind = "software"\nmeasurements = ["{measurement}"]\n'
        (self.at["issuer"].folder / "references.toml").write_text(references)
        policy = f'[attestation]\nissuer = "{ISSUER}"\n'
        (self.at["east"].folder / "site/policy.toml").write_text(policy)
        self.start(
            "issuer", f"issuer serve ../east/root --references references.toml --listen {ISSUER}"
        )
        self.stop("east", signal.SIGTERM)
        self.start("east")

    @property
    def results(self) -> Path | None:
        return next(
            (each.parent for each in self.at["hub"].folder.glob("results/*/summary.json")), None
        )

    def summary(self) -> dict:
        return json.loads((self.results / "summary.json").read_text()) if self.results else {}

    def rounds(self) -> list[dict]:
        return self.summary().get("rounds", [])

    def await_whole_round(self) -> None:
        """Wait for a round with every site, that began after this call."""
        done = len(self.rounds()) + 1

        def is_whole() -> bool:
            if self.summary().get("status") == "completed":
                sys.exit("the job ended before all faults were tried: give it more --rounds")
            return any(len(each["accepted"]) == len(SITES) for each in self.rounds()[done:])

        eventually(is_whole, PATIENCE)

    def disturb(self, name: str, how: signal.Signals | None) -> None:
        """Take a party away, and bring it back."""
        began = time.monotonic()
        self.stop(name, how) if how else self.router.run(f"ip link set {name} down")
        if name == "issuer":  # it is missed only by a party that asks for a token, as at its start
            refused, renewed = (self.expecting("east", w) for w in ("not renewed", "has a token"))
            self.stop("east", signal.SIGTERM)
            self.start("east")
            refused()
        else:
            time.sleep(max(began + (5 if how else CUT_SECONDS) - time.monotonic(), 0))
        self.start(name) if how else self.router.run(f"ip link set {name} up")
        if name == "issuer":
            renewed()

    def verdicts(self, planned: int) -> Iterator[tuple[str, bool]]:
        trained = [each for each in self.rounds() if each["status"] == "completed"]
        yield f"{len(trained)} of {planned} rounds were trained", len(trained) == planned
        model = (self.results / "model.safetensors").read_bytes()
        for name in SITES:
            own = self.at[name].folder.glob("site/models/*/model.safetensors")
            yield f"{name} has the model", [each.read_bytes() for each in own] == [model]
        roots = (f"--trust ../{name}/root/bulletin.json" for name in ("hub", "judge", *SITES))
        receipts = (f"--receipts ../{name}/site/receipts.jsonl" for name in SITES)
        command = f"secagg audit verify {self.results} {' '.join((*roots, *receipts))}"
        yield "the audit log verifies, with all receipts", self.at["hub"].start(command).wait() == 0
        logs = [host.log for host in self.at.values()] + list(self.results.glob("*.log"))
        spoilt = [str(each) for each in logs if "Traceback" in each.read_text()]
        yield f"logs that hold a traceback: {', '.join(spoilt) or 'none'}", not spoilt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--scheme", choices=("mask", "mk-ckks", "ckks"), default="mask")
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the faults")
    given = parser.parse_args()
    given.folder.mkdir()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no service is left behind
    settings = {
        "rounds": given.rounds,
        "attack.count": 0,
        "aggregation.scheme": given.scheme,
        "aggregation.referee": "true",
    }
    moments = random.Random(given.seed)  # noqa: S311
    with ExitStack() as stack:
        federation = Federation(given.folder.absolute(), stack)
        federation.begin_job(" ".join(f"--set {key}={value}" for key, value in settings.items()))
        federation.await_whole_round()
        print("| Who | Fault | In round | Seconds until all train again |\n|---|---|---|---|")
        for role, name in VICTIMS.items():
            for fault, how in FAULTS.items():
                time.sleep(moments.random())
                round_, began = len(federation.rounds()) + 1, time.monotonic()
                federation.disturb(name, how)
                federation.await_whole_round()
                print(
                    f"| {role} | {fault} | {round_} | {time.monotonic() - began:.0f} |", flush=True
                )
        done = federation.expecting("hub", " is done: ")
        eventually(lambda: len(federation.rounds()) >= given.rounds - 5, 20 * given.rounds)
        federation.stop("west", signal.SIGKILL)
        done()
        caught_up = federation.expecting("west", "ended while this site was away")
        federation.start("west")
        caught_up()
        for name in federation.services:
            federation.stop(name, signal.SIGTERM)
        verdicts = dict(federation.verdicts(given.rounds))
    for finding, is_good in verdicts.items():
        print(f"{'ok' if is_good else 'FAIL':5}{finding}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
