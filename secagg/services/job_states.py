"""How each job stands, for `secagg job list`, the live page and the metrics."""

from dataclasses import dataclass
from pathlib import Path

from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.jobs import Job, jobs_in
from secagg.errors import printable
from secagg.services.board.contents import Progress
from secagg.services.board.hosting import JobRecords

STATES = ("awaiting", "queued", "running", "stopped", "done", "cancelled")


@dataclass(frozen=True)
class JobState:
    """A job, with the coordinator's word on it once it has begun."""

    job: Job
    progress: Progress | None

    @property
    def state(self) -> str:
        begun = self.progress.state if self.progress else None
        if self.job.cancelled_by and begun != "done":
            return "cancelled"
        return begun or ("awaiting" if self.job.awaited else "queued")

    @property
    def is_open(self) -> bool:
        return self.state not in ("done", "cancelled")

    def __str__(self) -> str:
        if self.state == "cancelled" and self.job.cancelled_by:
            return f"cancelled by {', '.join(self.job.cancelled_by)}"
        if self.state == "awaiting":
            return f"awaiting approval from {', '.join(self.job.awaited)}"
        note = self.progress.note if self.progress else ""
        return f"{self.state}: {printable(note)}" if note else self.state


def job_states(folder: Path) -> list[JobState]:
    """Return the jobs on a coordinator's board, in the order in which they were proposed."""
    begun = JobRecords.find(folder)
    return [JobState(job, begun.get(job.key)) for job in jobs_in(BulletinFolder(folder).all())]
