"""A config made ready to run: its data loaded, its federation provisioned, its two apps built."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from secagg.config.schema import Config
from secagg.engines.attestation import attested
from secagg.engines.environment import referee_process
from secagg.enrolment.provisioning import write_federation
from secagg.runs.checkpoint import (
    STATE,
    begin,
    federation_in,
    has_begun,
    require_no_results,
)
from secagg.runs.lifecycle import Report
from secagg.runs.loop import Job
from secagg.services.control import holding
from secagg.storage.disk import make_private_folder
from secagg.training.catalogue import load_trainer
from secagg_clients.app import build as build_client
from secagg_server.app import build as build_server


@dataclass(frozen=True)
class Apps:
    """The two Flower apps of a run, and the job that the ServerApp carries out."""

    server: ServerApp
    client: ClientApp
    job: Job


@contextmanager
def prepared_apps(config: Config, scratch: Path, out: Path, report: Report) -> Iterator[Apps]:
    state = out.absolute() / STATE
    federation = federation_in(state)
    client_app = build_client(config, federation)
    trainer = load_trainer(config)
    plan = config.plan(trainer.weights, buffers=trainer.float_buffers)
    trainer.rehearse_all()
    # One person holds all the sites, and reads the run's report and not their logs.
    for site, name in enumerate(plan.sites):
        trainer.warnings = [
            *trainer.warnings,
            *(f"at {name}, {w}" for w in trainer.data_warnings(site)),
        ]
    make_private_folder(state)
    with ExitStack() as stack:
        stack.enter_context(holding(state / ".lock", f"another run is using {state.parent}"))
        if not has_begun(state):
            require_no_results(out)  # again, since another run may have finished meanwhile
            shutil.rmtree(federation, ignore_errors=True)  # what a crash left of an earlier start
            write_federation(federation, plan)
        stack.enter_context(attested(plan, config.identity.tampered, federation, scratch))
        if not has_begun(state):
            begin(state, config, federation)
        referee = (
            stack.enter_context(referee_process(federation, scratch, out)) if plan.referee else None
        )
        job = Job(config, trainer, federation, referee, out, report)
        yield Apps(build_server(job), client_app, job)
