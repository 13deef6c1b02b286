"""The referee as a gRPC service, for its plan's coordinator alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc

from secagg.enrolment.code_pins import import_strings, require_pinned, search_code_in
from secagg.enrolment.succession import require_open
from secagg.enrolment.tls import Credentials
from secagg.errors import Declined, PeerError, VerificationError, logger
from secagg.protocol.party import Party
from secagg.protocol.plan import REFEREE
from secagg.protocol.referee.machine import Referee
from secagg.protocol.steps import MOVES
from secagg.services.board.following import await_first_plan, follow_hello
from secagg.storage import party_folder as files
from secagg.transports.rpc.channels import listening
from secagg.transports.rpc.referee_client import METHOD, SERVICE, from_frames, to_frames
from secagg.transports.rpc.referee_pb2 import Frame


@contextmanager
def serving(folder: Path, listen: str) -> Iterator[str]:
    """Serve until the block ends. Gives the address, with the port that was taken."""
    await_first_plan(files.role_folder(folder, REFEREE))
    own, party, _ = files.open_role(folder, REFEREE)
    search_code_in(own)
    _require_pinned_rule(party)
    keys = Credentials.read(own)
    handler = grpc.stream_stream_rpc_method_handler(
        partial(_exchange, own), Frame.FromString, Frame.SerializeToString
    )
    tls = grpc.ssl_server_credentials(
        [(keys.key, keys.certificate)], keys.peer, require_client_auth=True
    )
    with listening(listen, tls, SERVICE, {METHOD: handler}) as address:
        yield address


def _require_pinned_rule(party: Party) -> None:
    require_pinned(import_strings(party.plan.filter.rule), party.policy)


def _exchange(
    folder: Path, frames: Iterator[Frame], context: grpc.ServicerContext
) -> Iterator[Frame]:
    try:
        party, store = files.open_party(folder)  # each time, so that a renewed token takes effect
        limits = {
            step.value: move.request.max_packet_bytes(party.site_count)
            for step, move in MOVES.items()
        }
        bulk = Referee(party, store).bulk_limit()
        request = from_frames(frames, lambda step: limits.get(step, 0), bulk)
        follow_hello(folder, request)
        party, store = files.open_party(folder)
        require_open(folder, party.plan_digest)
        _require_pinned_rule(party)
        reply = Referee(party, store).handle(request)
    except (PeerError, VerificationError, Declined) as error:
        logger.warning("refused a request: %s", error)
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"refused: {error}")
    except grpc.RpcError:
        logger.warning("the coordinator hung up in the middle of a request")
    except Exception:
        logger.exception("failed")
        context.abort(grpc.StatusCode.INTERNAL, "failed; the referee's own log has the details")
    else:
        logger.info("answered %s in round %d", reply.step, reply.round)
        yield from to_frames(reply)
