"""A run of the plan's experiment, on a coordinator that is already serving."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import httpx

from secagg.config.schema import Config
from secagg.enrolment.code_pins import require_pinned, search_code_in
from secagg.enrolment.succession import why_closed
from secagg.errors import ConfigError, Stalled
from secagg.protocol.plan import COORDINATOR
from secagg.runs.checkpoint import STATE, begin, has_begun
from secagg.runs.lifecycle import Report, keeping_results
from secagg.runs.loop import SITES_REMEDY, Job, run_rounds
from secagg.runs.results import RoundReport, Summary
from secagg.services.control import (
    RUN_STATUS,
    RunStatus,
    connections,
    coordinator_client,
    sole_run,
)
from secagg.services.endings import keep_ending
from secagg.services.flower_runtime.server_run import new_run
from secagg.storage.party_folder import open_role
from secagg.training.catalogue import load_trainer
from secagg.transports.distances import RoundTrip
from secagg.transports.links import LinkReport
from secagg.transports.streams.shelf import Shelf

Tell = Callable[[str], None]


def submit(
    folder: Path,
    config: Config,
    out: Path,
    referee: str | None,
    show: Report,
    tell: Tell,
    *,
    resume: bool,
) -> Summary:
    own, party, _ = open_role(folder, COORDINATOR)
    if bool(referee) != bool(party.plan.referee):
        raise ConfigError(
            f"--referee: the plan {'needs one' if party.plan.referee else 'has none'}"
        )

    if closed := why_closed(own, party.plan_digest):
        raise ConfigError(f"the plan in {own} {closed}: agree on another")
    search_code_in(own)
    require_pinned(config.coordinator_imports, party.policy)

    def execute(report: Report) -> None:
        with coordinator_client(own) as client:
            job = Job(config, load_trainer(config), own, referee, out, report)
            if not has_begun(out / STATE):
                begin(out / STATE, config, own)
            run_on_coordinator(job, client, tell)

    with sole_run(own):
        return keeping_results(
            config,
            out,
            own,
            execute,
            show,
            resume=resume,
            deployed=True,
            relays=list(party.plan.relays),
        )


def run_on_coordinator(job: Job, client: httpx.Client, tell: Tell) -> None:
    own, party, _ = open_role(job.federation, COORDINATOR)
    status = RunStatus(out=job.out.absolute(), rounds=job.config.rounds)
    status.write(own / RUN_STATUS)

    def await_sites(first: bool) -> None:
        """Wait for all sites before the first round, and for enough of them before any other."""
        timeout, fewest = job.config.aggregation.timeout, party.plan.min_sites
        deadline, told = time.monotonic() + timeout, False
        while True:
            sites = {
                name: each for name, each in connections(client).items() if name in party.plan.sites
            }
            away = [site for site, each in sites.items() if not each.connected]
            enough, late = len(sites) - len(away) >= fewest, time.monotonic() > deadline
            if enough and (late or not (first and away)):
                return
            if late or not away:
                missing = ", ".join(
                    site for site in party.plan.sites if site in away or site not in sites
                )
                cause = f"the plan needs {fewest} sites, and these are not connected: {missing}"
                raise Stalled(cause, SITES_REMEDY).stopping_the_run()
            if not told:
                tell(f"waiting up to {timeout:g} s for {', '.join(away)}")
                told = True
            time.sleep(0.2)

    def publish(report: RoundReport, links: LinkReport) -> None:
        status.model_copy(update={"last": report, "links": links}).write(own / RUN_STATUS)

    def round_trips() -> dict[str, RoundTrip]:
        return {site: c.round_trip for site, c in connections(client).items() if c.round_trip}

    job = replace(job, round_trips=round_trips, shelf=(shelf := Shelf(own)))
    shelf.clear()  # of what a crash left
    with ExitStack() as stack:
        stack.callback(shelf.clear)
        grid = stack.enter_context(new_run(client))
        run_rounds(replace(job, await_sites=await_sites, watch=publish, tell=tell), grid)
    if absent := keep_ending(own, job.out):
        tell(f"{', '.join(absent)} missed the end of the run, and will get the model once back")
