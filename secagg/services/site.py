"""A site's service: a SuperNode that runs the plan's experiment, as far as the policy allows."""

from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from secagg.config.schema import Config
from secagg.enrolment import tls
from secagg.enrolment.code_pins import Unpinned, require_pinned
from secagg.enrolment.invitation import coordinator_context
from secagg.errors import ConfigError, PeerError, SecAggError, VerificationError, logger
from secagg.protocol.policy import Policy
from secagg.protocol.reasons import Cause
from secagg.services.board.following import await_first_plan, follow_hello, has_board
from secagg.services.catching_up import catching_up
from secagg.services.control import SERVING, holding
from secagg.services.events import log_event
from secagg.services.flower_runtime.supernode import run_supernode
from secagg.services.preflight import open_site, own_checks
from secagg.services.responses import responding
from secagg.services.site_metrics import serve_metrics
from secagg.services.site_watch import SiteWatch
from secagg.storage.disk import make_private_folder
from secagg.storage.party_folder import STATE, open_party, read_party_key
from secagg.transports.addresses import host_and_port
from secagg.transports.flower.courier import Courier
from secagg.transports.flower.failures import error_reply
from secagg.transports.flower.records import read_packet
from secagg_clients.app import build as build_client


def serve_site(
    folder: Path, coordinator: str, metrics: str | None = None, relay: str | None = None
) -> None:
    host_and_port("--coordinator", coordinator)
    if relay:
        host_and_port("--relay", relay)
    folder = folder.absolute()
    name, _ = read_party_key(folder)
    make_private_folder(folder / STATE)
    with holding(folder / SERVING, f"a site already runs in {folder}"):
        watch = SiteWatch(name)
        if metrics:
            serve_metrics(folder, watch.registry, metrics)
        await_first_plan(folder)
        _check_at_start(folder)
        plan = open_party(folder)[0].plan.federation
        log_event("started", f"{name} has started, in plan {plan}", site=name, plan=plan)

        def answer(message: Message, context: Context) -> Message:
            try:
                with suppress(PeerError, VerificationError):  # the mod tells the coordinator why
                    follow_hello(folder, read_packet(message.content))
                app, context.node_config["partition-id"] = _app_for(folder)
                return app(message, context)
            except Unpinned as error:
                logger.warning("secagg: %s", error, extra={"event": Cause.DECLINED})
                reason = "its policy does not pin the code that the plan runs"
                return error_reply(message, reason, Cause.DECLINED, name)
            except SecAggError as error:
                logger.error("secagg: %s", error, extra={"event": Cause.FAILED})
            except Exception:  # the SuperNode takes no other message until this one is answered
                logger.exception(
                    "secagg: no handler took this message", extra={"event": Cause.FAILED}
                )
            reason = "failed: it cannot run this plan; the site's own log has the details"
            return error_reply(message, reason, Cause.FAILED, name)

        def handle(message: Message, context: Context) -> Message:
            def watched(whole: Message) -> Message:
                return watch.answering(whole, partial(answer, whole, context))

            with working:
                return courier.carry(message, watched)

        courier = Courier(folder, coordinator, relay)
        key = tls.read_key(folder / tls.NODE_KEY)
        with catching_up(folder, coordinator), responding(folder, coordinator) as working:
            run_supernode(
                coordinator, partial(coordinator_context, folder), key, handle, watch.connection
            )


def _check_at_start(folder: Path) -> None:
    """A site that joined a board starts all the same, since its next job may be another."""
    try:
        party, _ = open_site(folder)
        if failed := [check for check in own_checks(folder) if not check.passed]:
            # An issuer may yet give it a token, and until then its peers keep it out.
            if [check.name for check in failed] != ["token"] or not party.policy.attestation:
                raise ConfigError(failed[0].finding)
            logger.warning("secagg: %s", failed[0].finding)
        _app_for(folder)
    except ConfigError as error:
        if not has_board(folder):
            raise
        logger.warning("secagg: %s", error)


def _app_for(folder: Path) -> tuple[ClientApp, int]:
    """A new plan or policy holds from the next message."""
    party, config = open_site(folder)
    app = _app(folder, config.model_dump_json(), party.policy.model_dump_json())
    return app, list(party.plan.sites).index(party.name)


@lru_cache(maxsize=1)
def _app(folder: Path, config_json: str, policy_json: str) -> ClientApp:
    config = Config.model_validate_json(config_json)
    require_pinned(config.site_imports, Policy.model_validate_json(policy_json))
    app: ClientApp = build_client(config, folder)
    return app
