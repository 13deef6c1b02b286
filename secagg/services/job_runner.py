"""The part of the coordinator's service that runs approved jobs, one after another."""

import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from secagg.enrolment import succession
from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.home import RESULTS
from secagg.enrolment.jobs import Job, jobs_in
from secagg.enrolment.trust import held_plan
from secagg.errors import ConfigError, printable
from secagg.protocol.plan import Plan, plan_digest
from secagg.runs.results import Summary
from secagg.services.board.contents import Progress
from secagg.services.board.hosting import HOSTING, Hosting, JobRecords
from secagg.services.control import RUNNING, SECAGG, Connection, is_held
from secagg.services.events import log_event
from secagg.services.renewal import renew_for_new_plan
from secagg.services.repeating import repeat
from secagg.transports.addresses import host_and_port

ATTEMPTS = 6  # in a row that finish no round; each may cost the sites some of their budgets
FIRST_PAUSE_SECONDS = 5.0

_GLANCE_SECONDS = 0.5
_GRACE_SECONDS = 10

Connections = Callable[[], Mapping[str, Connection]]


@contextmanager
def running_jobs(folder: Path, connections: Connections) -> Iterator[None]:
    """Run the jobs of a coordinator that `secagg host` set up, until the block ends."""
    stop = threading.Event()
    thread = repeat(_Runner(folder, connections, stop).step, _GLANCE_SECONDS, stop, "job_failed")
    if Hosting.find(folder):
        thread.start()
    try:
        yield
    finally:
        stop.set()
        if thread.is_alive():
            thread.join(2 * _GRACE_SECONDS)


class _Runner:
    """Each attempt is `submit --resume` in a process of its own, so that none taints the next."""

    def __init__(self, folder: Path, connections: Connections, stop: threading.Event) -> None:
        self._folder, self._connections, self._stop = folder.absolute(), connections, stop
        self._failures, self._not_before = 0, 0.0

    def step(self) -> None:
        begun = JobRecords.find(self._folder)
        jobs = {job.key: job for job in jobs_in(BulletinFolder(self._folder).all())}
        unfinished = (key for key, each in begun.items() if each.state in ("running", "stopped"))
        queued = (key for key, job in jobs.items() if job.is_approved and key not in begun)
        if not (key := next(unfinished, None) or next(queued, None)):
            return
        if key not in jobs and key == plan_digest(held := held_plan(self._folder)).hex():
            jobs[key] = Job.unlisted(held)  # its proposer's bulletin is damaged, or has dropped it
        if (job := jobs.get(key)) is None or self._is_cancelled(job):
            self._end(key, job, Progress(state="cancelled"))
        elif self._failures < ATTEMPTS and time.monotonic() >= self._not_before:
            self._attempt(job)

    def _attempt(self, job: Job) -> None:
        if is_held(self._folder / RUNNING):
            return  # someone has run `submit` by hand
        results = self._folder.parent / RESULTS  # a job's name can change, and its id cannot
        out = next(results.glob(f"*-{job.id}"), results / f"{job.name}-{job.id}")
        hosting, before = Hosting.read(self._folder / HOSTING), _rounds_in(out)
        try:
            if held_plan(self._folder) != job.text:
                self._note(job, Progress(state="running", note="starting"))
                succession.take(self._folder, job.text)
                renew_for_new_plan(self._folder)
            if away := self._away(job.plan, hosting):
                self._note(job, Progress(state="running", note=printable(f"waiting for {away}")))
                return
            self._note(job, Progress(state="running"))
            failure = self._submit(job, hosting, out)
        except ConfigError as error:
            failure = printable(str(error))
        if failure is None:
            self._end(job.key, job, Progress(state="done", note=f"{RESULTS}/{out.name}"))
        elif not self._stop.is_set() and not self._is_cancelled(job):
            self._failures = self._failures + 1 if _rounds_in(out) == before else 1
            self._not_before = time.monotonic() + FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1)
            if self._failures < ATTEMPTS:
                self._note(job, Progress(state="running", note=f"it will try again: {failure}"))
            else:
                remedy = "restart `secagg host` to try again, or cancel the job"
                self._note(job, Progress(state="stopped", note=f"{failure}; {remedy}"))

    def _away(self, plan: Plan, hosting: Hosting) -> str | None:
        """Return who must be there before an attempt is worth making. Waiting costs nothing."""
        present = {site for site, each in self._connections().items() if each.connected}
        if len(present & plan.sites.keys()) < plan.min_sites:
            return ", ".join(site for site in plan.sites if site not in present)
        if plan.referee:
            if not hosting.referee:
                return "the referee's address: restart with `secagg host --referee HOST:PORT`"
            try:
                socket.create_connection(host_and_port("--referee", hosting.referee), 5).close()
            except OSError:
                return "the referee"
        return None

    def _submit(self, job: Job, hosting: Hosting, out: Path) -> str | None:
        """Return why the run did not complete, or None if it did."""
        arguments = [str(self._folder), f"--out={out}", f"--timeout={hosting.timeout}", "--resume"]
        arguments += [f"--referee={hosting.referee}"] * bool(job.plan.referee)
        last = [""]

        def relay() -> None:
            for line in filter(None, map(str.strip, child.stdout or ())):
                last[0] = line
                log_event("job_output", f"job {job.id}: {line}", job=job.id)

        with subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", *SECAGG, "submit", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as child:
            try:
                (reader := threading.Thread(target=relay, daemon=True)).start()
                while child.poll() is None and not self._stop.wait(_GLANCE_SECONDS):
                    if self._is_cancelled(job):
                        break
            finally:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
                child.kill()
            reader.join(_GRACE_SECONDS)
        if child.returncode == 0:
            return None
        if last[0].startswith("error: "):
            return printable(last[0].removeprefix("error: "))
        return f"its process ended with status {child.returncode}"

    def _is_cancelled(self, job: Job) -> bool:
        return bool(job.cancelled_by or succession.why_closed(self._folder, plan_digest(job.text)))

    def _end(self, key: str, job: Job | None, progress: Progress) -> None:
        if job:
            self._note(job, progress)
        else:
            JobRecords.note(self._folder, key, progress)
        self._failures, self._not_before = 0, 0.0

    def _note(self, job: Job, progress: Progress) -> None:
        if JobRecords.find(self._folder).get(job.key) != progress:
            JobRecords.note(self._folder, job.key, progress)
            text = f"job {job.id} is {progress.state}" + f": {progress.note}" * bool(progress.note)
            level = logging.ERROR if progress.state == "stopped" else logging.INFO
            log_event(f"job_{progress.state}", text, level, job=job.id)


def _rounds_in(out: Path) -> int:
    return len(summary.rounds) if (summary := Summary.find(out)) else 0
