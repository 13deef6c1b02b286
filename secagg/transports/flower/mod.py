"""The client mod: the only way out of a site's ClientApp."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.common import MessageTypeLegacy

from secagg.enrolment import succession
from secagg.enrolment.planning import checked_path
from secagg.errors import (
    ConfigError,
    Damaged,
    Declined,
    DiskError,
    PeerError,
    SecAggError,
    SiteFault,
    UpdateError,
    VerificationError,
    logger,
)
from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.protocol.reasons import Cause
from secagg.protocol.site.contribution import Assignment, Update
from secagg.protocol.site.machine import Site
from secagg.protocol.steps import Step
from secagg.protocol.store import Store
from secagg.storage import party_folder as files
from secagg.storage.audit_files import keep_model, keep_receipt
from secagg.storage.rollback import marking
from secagg.tensors.pages import reclaim
from secagg.transports.flower import legacy, records
from secagg.transports.flower.failures import error_reply
from secagg.transports.flower.questions import QUESTIONS, answer_question
from secagg.transports.flower.records import ClientAppCallable

_FAILED = {"event": Cause.FAILED}


class SecureMod:
    """Makes a ClientApp a site. List it first in `mods`, so that nothing can go around it.

    Args:
        folder: The site's own folder. Or what `provision` wrote, in which case the node's
            `partition-id` picks the site.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = checked_path("folder", folder).absolute()

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        # Flower sends an exception's text to the server, and that text may quote the site's data.
        try:
            return Message(self._answer(message, context, call_next), reply_to=message)
        except (PeerError, Declined) as error:
            failure = Failure.of(error)
            logger.warning("secagg: %s", error, extra={"event": failure.cause})
            return error_reply(message, failure.reason, failure.cause, self._name(context))
        except DiskError as error:
            logger.error("secagg: %s", error, extra=_FAILED)
            reason = "failed: it cannot write to its disk; the site's own log has the details"
        except Damaged as error:
            logger.error("secagg: %s; `secagg site check` gives the remedy", error, extra=_FAILED)
            reason = "failed: its stored state is damaged; the site's own log has the details"
        except SecAggError as error:
            logger.error("secagg: %s", error, extra=_FAILED)
            reason = (
                "failed: its folder, data or task is at fault; the site's own log has the details"
            )
        except Exception as error:
            logger.exception("secagg: this site failed", extra=_FAILED)
            reason = f"failed with {type(error).__name__}; the site's own log has the details"
        return error_reply(message, reason, Cause.FAILED, self._name(context))

    def _name(self, context: Context) -> str | None:
        with suppress(SecAggError):
            folder = files.site_folder(self._folder, context.node_config.get("partition-id"))
            return files.read_party_key(folder)[0]
        return None

    def _answer(self, message: Message, context: Context, app: ClientAppCallable) -> RecordDict:
        folder = files.site_folder(self._folder, context.node_config.get("partition-id"))
        with suppress(VerificationError):  # which is refused below
            succession.follow_hello(folder, records.read_packet(message.content))
        party, store = files.open_party(folder)
        succession.require_open(folder, party.plan_digest)
        if party.name not in party.plan.sites:
            raise ConfigError(f"{self._folder} is the {party.name}'s folder, not a site's")
        experiment = files.is_experiment(self._folder, party)
        with nullcontext() if experiment else marking(folder, party, store):
            return _OpenSite(folder, party, store, experiment).answer(message, context, app)


@dataclass(frozen=True)
class _OpenSite:
    """A site whose folder has been read, for one message."""

    folder: Path
    party: Party
    store: Store
    experiment: bool

    def answer(self, message: Message, context: Context, app: ClientAppCallable) -> RecordDict:
        folder, party, store = self.folder, self.party, self.store
        if records.HEADER not in message.content:
            if records.category(message) == MessageTypeLegacy.GET_PARAMETERS:
                raise PeerError(COORDINATOR, "asked for a plain model: it needs initial_parameters")
            if records.category(message) not in QUESTIONS:
                raise PeerError(
                    COORDINATOR,
                    "asked for a plain update: it must use SecureStrategy or SecureWorkflow",
                )
            return answer_question(party, store, message, partial(_call, app, message, context))
        try:
            packet = records.read_packet(message.content)
        except VerificationError as error:
            raise PeerError(COORDINATOR, f"sent a bad request: {error}") from None
        assignment = None
        if packet.step == Step.TRAIN:
            message.content = records.without_packet(message.content)
            try:
                instructions = records.instructions_of(
                    message.metadata.message_type, message.content
                )
            except VerificationError as error:
                raise PeerError(COORDINATOR, f"sent a bad model: {error}") from None
            assignment = Assignment(
                instructions.digest,
                partial(
                    _train_silently if party.plan.privacy else _train,
                    app,
                    message,
                    context,
                    party.plan,
                ),
                records.settings_digest(context.run_config),
                instructions.tally,
                instructions.model,
                self.experiment,
            )
        site = Site(party, store)
        reply = site.handle(packet, assignment)
        keep_receipt(folder, packet)
        if packet.step == Step.LEAVE and len(packet.bulk):
            kept = keep_model(folder, packet)
            logger.info("secagg: the run's model is in %s", kept, extra={"event": "model"})
        if packet.step == Step.CLOSE and (notice := site.notice()):
            logger.warning("secagg: %s is %s", party.name, notice, extra={"event": "kept_out"})
        return records.packet_records(reply)


def _train(app: ClientAppCallable, message: Message, context: Context, plan: Plan) -> Update:
    """Where the plan opens histograms, a reply holds sums over rows, and is no changed model."""
    model = records.all_tensors(message.content)
    reclaim(model)
    sent = set(message.content.array_records)
    content = _call(app, message, context)
    if legacy.is_fit_result(content):
        return legacy.update_in(content, model)
    given = sorted(content.array_records)
    if len(given) > 1 and set(given) != sent and not plan.opens_histograms:
        raise UpdateError(
            f"its ClientApp's reply holds the ArrayRecords {given}, and the strategy sent "
            f"{sorted(sent)}: it must send each that is summed, if only as zeros"
        )
    try:
        tensors = records.all_tensors(content)
    except VerificationError as error:
        raise UpdateError(f"its ClientApp's reply is no update: {error}") from None
    if message.metadata.message_type == records.TALLY:
        return Update(tensors, None, 1.0)
    if len(content.metric_records) != 1:
        raise UpdateError("its ClientApp's reply must hold exactly one MetricRecord")
    (record,) = content.metric_records.values()
    metrics = dict(record)
    weight = metrics.pop(plan.weight_key, None)
    if not isinstance(weight, int | float):
        raise UpdateError(
            f"its ClientApp's reply has no number named {plan.weight_key!r} to weigh it by"
        )
    return Update(tensors, None if plan.opens_histograms else model, weight, metrics)


def _train_silently(
    app: ClientAppCallable, message: Message, context: Context, plan: Plan
) -> Update:
    """Under privacy, a failure that a crafted model sets off would tell of the data."""
    try:
        return _train(app, message, context, plan)
    except PeerError:
        raise
    except Exception:
        logger.exception("secagg: training failed, so this site sends only noise", extra=_FAILED)
        model = records.all_tensors(message.content)
        return Update(model, model, 1.0)


def _call(app: ClientAppCallable, message: Message, context: Context) -> RecordDict:
    reply = app(message, context)
    if reply.has_error():
        logger.error(
            "secagg: the ClientApp answered with an error: %s", reply.error.reason, extra=_FAILED
        )
        raise SiteFault("its ClientApp answered with an error; the site's own log has the details")
    return reply.content
