"""The commands by which organisations agree on a job, and follow it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secagg.cli.enrolling import show_code
from secagg.cli.hosting import HomeFolder
from secagg.cli.running import AS_STATS, AsStats, ConfigName, Overrides
from secagg.config.loading import find_config
from secagg.enrolment.home import Home
from secagg.enrolment.jobs import Job, is_code_of, unconfirmed
from secagg.errors import ConfigError
from secagg.runs.proposal import in_plain_words
from secagg.storage.disk import write_public

if TYPE_CHECKING:
    from secagg.services.job_desk import JobDesk

_Job = Annotated[
    str | None, typer.Argument(help="Its id or name.", show_default="the only one that fits")
]


def propose(
    config: ConfigName,
    overrides: Overrides = None,
    without: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Leave out a site, a relay or an organisation. May be repeated."
        ),
    ] = None,
    stats: AsStats = False,
    folder: HomeFolder = Path(),
) -> None:
    """Propose a job to all who have joined. Each organisation, yours too, must then approve it."""
    desk = _desk(folder)
    overrides = [*(overrides or ()), *[AS_STATS] * stats]
    job = desk.propose(find_config(config), overrides, without or ())
    relays = f", with the relays {', '.join(job.plan.relays)}" * bool(job.plan.relays)
    print(f"proposed job {job.id}, for the sites {', '.join(job.plan.sites)}{relays}")
    print(f"it is {desk.standing(job)}: each runs `secagg job approve`")


def approve(
    job: _Job = None,
    code: Annotated[
        str | None,
        typer.Option(help="The code that all the others see. If it is this job's, do not ask."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Do not ask, if you have confirmed every root before.")
    ] = False,
    folder: HomeFolder = Path(),
) -> None:
    """Show a job in plain words, check that this machine can do its part, and sign if you agree."""
    from secagg.services.preflight import plan_checks

    desk = _desk(folder)
    coded = (each.id for each in desk.jobs if code and is_code_of(each.text, code))
    found = desk.find(job or next(coded, None), desk.awaits_us, f"awaits {desk.own.name}")
    if code and not is_code_of(found.text, code):
        raise ConfigError(
            f"that is not the code of job {found.id}. If it was copied exactly, the coordinator "
            "has shown you and the others different plans: tell them not to approve"
        )
    desk.require_can_approve(found)
    _show_plan(desk, found)
    for party in Home(folder).parties:
        for check in plan_checks(party, found.plan):
            if not check.passed:
                raise ConfigError(f"{party} could not do its part: {check.finding}")
            print(f"ok   {party.name}'s {check.name}: {check.finding}")
    show_code(desk.own, found.plan, found.text)
    strangers = unconfirmed(desk.own, found.plan)
    if yes and strangers and not code:
        raise ConfigError(
            f"--yes: you have yet to confirm the root of {', '.join(strangers)}: compare the "
            "job's code with every other organisation, and give it as --code"
        )
    if not (yes or code):
        question = f"Approve this job for {desk.own.name}?"
        if strangers:
            question = f"Has every other organisation told you that same code? {question}"
        typer.confirm(question, abort=True)
    print(f"approved job {found.id}; it is {desk.standing(desk.approve(found))}")


def list_jobs(folder: HomeFolder = Path()) -> None:
    """Show who has joined, and how each job stands."""
    desk = _desk(folder)
    for name, bulletin in desk.bulletins.items():
        print(f"{name} has joined, with {', '.join(bulletin.members) or 'no member yet'}")
    print("" if desk.jobs else "\nno job has been proposed")
    for job in desk.jobs:
        print(f"{job.id}  {job.name}, from {job.proposer}: {desk.standing(job)}")


def show(
    job: _Job = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write its plan, for a root that is offline."),
    ] = None,
    folder: HomeFolder = Path(),
) -> None:
    """Show a job in plain words, with the code that people compare."""
    desk = _desk(folder)
    found = desk.find(job, desk.is_open, "is open")
    desk.require_names_us(found)
    _show_plan(desk, found)
    show_code(desk.own, found.plan, found.text)
    if out:
        write_public(out, found.text)
        print(f"wrote {out}, for `secagg plan sign`")


def cancel(job: _Job = None, folder: HomeFolder = Path()) -> None:
    """Refuse a job or stop it, for good. Any organisation that has a part in it can."""
    from secagg.services.job_desk import JobDesk

    desk = JobDesk(Home(folder))
    found = desk.to_cancel(job)
    desk.cancel(found)
    print(f"cancelled job {found.id}")


def _desk(folder: Path) -> "JobDesk":
    from secagg.services.job_desk import JobDesk

    desk = JobDesk(Home(folder))
    desk.refresh()
    return desk


def _show_plan(desk: "JobDesk", job: Job) -> None:
    print(f"Job {job.id}, {job.name}, from {job.proposer}: {desk.standing(job)}\n")
    print(f"{in_plain_words(job.plan)}\n")
