"""What an organisation's operator does with jobs: list, propose, look into, approve and cancel."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from secagg.config.model import STATS
from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.home import Home
from secagg.enrolment.jobs import Job, is_code_of, jobs_in
from secagg.enrolment.organisation import Organisation, open_organisation
from secagg.enrolment.planning import plan_text
from secagg.enrolment.public_files import Bulletin
from secagg.enrolment.trust import held_plan
from secagg.errors import ConfigError, SecAggError, VerificationError
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.runs import proposal
from secagg.services.board.contents import Progress
from secagg.services.board.following import has_board, hear_own_root, sync
from secagg.services.job_states import JobState
from secagg.storage import party_folder as files

_OFFLINE = (
    "with a root that is kept elsewhere, `secagg job show --out plan.json` gives the plan for "
    "`secagg plan {}`"
)


class JobDesk:
    """The jobs as one organisation sees them. `refresh` asks the board."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._folders = [folder for folder in home.parties if has_board(folder)]
        if not self._folders:
            raise ConfigError(
                f"{home.path.absolute()} has joined no federation: run this in the folder in "
                "which `secagg join` or `secagg host` ran, or name that folder with --dir"
            )
        self.progress: dict[str, Progress] = {}
        self._read_copies()

    def refresh(self) -> None:
        self.progress = sync(self._folders[0]).jobs
        self._read_copies()

    def standing(self, job: Job) -> str:
        return str(JobState(job, self.progress.get(job.key)))

    def is_open(self, job: Job) -> bool:
        return JobState(job, self.progress.get(job.key)).is_open

    def awaits_us(self, job: Job) -> bool:
        return self.is_open(job) and self.own.name in job.awaited

    def find(self, wanted: str | None, usual: Callable[[Job], bool], what: str) -> Job:
        """Return the job with this id, name or code, or else the only one that is `usual`."""
        found = [job for job in self.jobs if usual(job)]
        if wanted:
            named = [
                job
                for job in self.jobs
                if wanted in (job.id, job.name) or is_code_of(job.text, wanted)
            ]
            found = [job for job in named if job in found] or named
        if not found:
            cause = f"is called {wanted!r}" if wanted else what
            raise ConfigError(f"no job {cause}: see `secagg job list`")
        if len(found) > 1:
            ids = ", ".join(f"{job.id} ({job.name})" for job in found)
            raise ConfigError(f"that could be any of the jobs {ids}: give its id, or its code")
        return found[0]

    def propose(self, path: Path, overrides: Sequence[str], without: Sequence[str]) -> Job:
        root = self._home.require_root("ask an organisation whose root is at hand to propose")
        parties = _leaving_out(self.bulletins, without)
        config = proposal.config_for(path, overrides, parties)
        if not config.aggregation.has_referee:
            parties = _keeping(parties, lambda _, member: member != REFEREE)
        if not config.relays:
            relays = proposal.relays_of(parties)
            parties = _keeping(parties, lambda _, member: member not in relays)
        if self.own.name not in parties:
            raise ConfigError(f"{self.own.name} would have no part in this job, so cannot propose")
        for name, bulletin in parties.items():
            _require_current(name, bulletin)
        plan = proposal.propose(config, parties)
        with self._publishing(root) as organisation:
            organisation.require_can_sign(plan)
            name = _name_from(path) + "-stats" * (config.model.kind == STATS)
            organisation.propose(plan, name, self._live())
        return next(job for job in self.jobs if job.text == plan_text(plan))

    def require_can_approve(self, job: Job) -> None:
        with open_organisation(self._home.require_root(_OFFLINE.format("sign"))) as organisation:
            self.require_names_us(job)
            if job.cancelled_by:
                raise ConfigError(f"job {job.id} was {self.standing(job)}: propose it again")
            organisation.require_can_sign(job.plan)
            if plan_text(job.plan) != job.text:
                raise ConfigError(
                    f"job {job.id} is not written as this release of secagg writes a plan: use "
                    f"the same release as {job.proposer}"
                )
            for plan in organisation.plans_ever_signed():
                if plan.federation.startswith(job.id) and plan != job.plan:
                    raise ConfigError(f"{job.id} is already the id of another plan that you signed")

    def require_names_us(self, job: Job) -> None:
        """Reading a code out vouches for it, so none is shown for a plan with an impostor."""
        if job.plan.roots.get(self.own.name, self.own.fingerprint) != self.own.fingerprint:
            raise ConfigError(
                f"job {job.id} gives {self.own.name} a root that is not yours. Someone, perhaps "
                "the coordinator, has swapped your bulletin: tell the others not to approve it"
            )
        if self.own.name not in job.plan.roots:
            raise ConfigError(f"{self.own.name} has no part in job {job.id}")

    def approve(self, job: Job) -> Job:
        with self._publishing(self._home.root) as organisation:
            organisation.sign(job.plan, self._live())
        return next((each for each in self.jobs if each.text == job.text), job)

    def to_cancel(self, wanted: str | None) -> Job:
        """A job that was signed can be named, and so cancelled, whatever the coordinator does."""
        for job in map(Job.unlisted, self._signed_or_held()):
            if wanted in (job.id, job.plan.federation):
                return job
        try:
            self.refresh()
            return self.find(wanted, self.is_open, "is open")
        except SecAggError as error:
            raise ConfigError(
                f"{error}. To cancel without the board, give the plan's id from `secagg status`"
            ) from None

    def cancel(self, job: Job) -> None:
        self.require_names_us(job)
        root = self._home.require_root(_OFFLINE.format("cancel"))
        with self._publishing(root) as organisation:
            if not organisation.bulletin.has_cancelled(job.text):
                organisation.cancel(job.text)

    def _signed_or_held(self) -> set[bytes]:
        return {each.plan for each in self.own.signed_plans} | self._held()

    def _held(self) -> set[bytes]:
        return set(filter(None, map(held_plan, self._folders)))

    def _live(self) -> set[bytes]:
        return {job.text for job in self.jobs if self.is_open(job)} | self._held()

    def _read_copies(self) -> None:
        folder = self._folders[0]
        hear_own_root(folder)
        self._home.require_own_bulletin(folder)
        self.bulletins = BulletinFolder(folder).all()
        self.own = self.bulletins[files.OwnRoot.read(folder / files.OWN_ROOT).organisation]
        self.jobs = jobs_in(self.bulletins)

    @contextmanager
    def _publishing(self, root: Path) -> Iterator[Organisation]:
        with open_organisation(root) as organisation:
            yield organisation
        for folder in self._folders:
            hear_own_root(folder)
        try:
            self.refresh()
        except SecAggError as error:
            raise SecAggError(
                f"that holds on this machine, and your service will pass it on, but {error}"
            ) from None


def _leaving_out(bulletins: Mapping[str, Bulletin], without: Sequence[str]) -> dict[str, Bulletin]:
    """An organisation that is left out keeps its part only if it has the only coordinator."""
    members = {name for bulletin in bulletins.values() for name in bulletin.members}
    if unknown := sorted(set(without) - members - bulletins.keys()):
        known = ", ".join(sorted((members | bulletins.keys()) - {COORDINATOR}))
        raise ConfigError(f"--without: nobody has joined as {unknown[0]!r}, only as {known}")
    hosted = any(COORDINATOR in bulletins[name].members for name in bulletins.keys() - set(without))

    def stays(organisation: str, member: str) -> bool:
        if organisation in without:
            return member == COORDINATOR and not hosted
        return member not in without or member in bulletins

    return _keeping(bulletins, stays)


def _keeping(
    bulletins: Mapping[str, Bulletin], stays: Callable[[str, str], bool]
) -> dict[str, Bulletin]:
    return {
        name: bulletin.model_copy(update={"members": kept})
        for name, bulletin in bulletins.items()
        if (kept := {key: each for key, each in bulletin.members.items() if stays(name, key)})
    }


def _require_current(name: str, bulletin: Bulletin) -> None:
    try:
        bulletin.revocation_list.require_current(time.time())
    except VerificationError as error:
        raise ConfigError(
            f"{error}: ask it to start its service or renew, or add --without {name}"
        ) from None


def _name_from(config: Path) -> str:
    return "-".join(re.findall("[a-z0-9]+", config.stem.lower()))[:40] or "job"
