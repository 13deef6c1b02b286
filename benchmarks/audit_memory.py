"""The peak memory of `secagg audit verify` on a long log, beside that on a tenth of it."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 1000
SECAGG = Path(sys.executable).with_name("secagg")
SETTINGS = ("attack.count=0", "filter.rule=none", "model.hidden=[]", "training.steps=1")


def verify(folder: Path) -> tuple[int, float, float]:
    """Its exit status, seconds and peak memory in MB."""
    started = time.monotonic()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([SECAGG, "audit", "verify", folder], **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), time.monotonic() - started, usage.ru_maxrss / 1000


def main() -> None:
    print("| Rounds | Log, MB | Seconds | Peak memory, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for rounds in (ROUNDS // 10, ROUNDS):
            out = Path(scratch, str(rounds))
            settings = (f"--set={each}" for each in (*SETTINGS, f"rounds={rounds}"))
            command = [SECAGG, "run", "quickstart", "--engine=inprocess", "--out", out, *settings]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            status, seconds, memory = verify(out)
            if status:
                sys.exit(f"the log of {rounds} rounds does not verify")
            size = (out / "audit.jsonl").stat().st_size / 1e6
            print(f"| {rounds:,} | {size:.0f} | {seconds:.0f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
