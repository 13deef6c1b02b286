"""Sites that cheat in the protocol itself. Each is a mod that comes before SecureMod."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from flwr.app import Context, Message

from secagg.protocol.messages import Seeds, Upload
from secagg.protocol.reasons import Cause
from secagg.protocol.site.contribution import CHANGE
from secagg.protocol.site.machine import PROGRESS, Progress
from secagg.protocol.steps import Step
from secagg.protocol.wire import AnyStatement, Signed, stored
from secagg.storage.party_folder import open_party, site_folder
from secagg.transports.flower import records
from secagg.transports.flower.failures import error_reply


@dataclass(frozen=True)
class Turn:
    """One request to a hostile site."""

    step: str
    folder: Path  # the site's own
    request: Message
    honest_reply: Callable[[], Message]


Cheat = Callable[[Turn], Message]


@dataclass(frozen=True)
class CheatMod:
    cheat: Cheat
    federation: Path
    first_hostile: int

    def __call__(
        self, message: Message, context: Context, call_next: records.ClientAppCallable
    ) -> Message:
        site = int(context.node_config["partition-id"])
        if site < self.first_hostile or records.HEADER not in message.content:
            return call_next(message, context)
        step = records.read_packet(message.content).step
        folder = site_folder(self.federation, site)
        turn = Turn(step, folder, message, lambda: call_next(message, context))
        return without_passenger(self.cheat(turn))


def without_passenger(reply: Message) -> Message:
    """Return a reply that answers its own step alone, so that the next step is asked for."""
    if not reply.has_error():
        reply.content = records.packet_records(records.read_packet(reply.content).alone())
    return reply


def false_sketch(turn: Turn, *, factor: float = -10) -> Message:
    """Uploads its update times `factor`, but announces and sketches the update that it trained."""
    party, store = open_party(turn.folder)
    tally = turn.request.metadata.message_type == records.TALLY
    if turn.step != Step.UPLOAD or tally or not party.plan.filtered:
        return turn.honest_reply()
    trained = bytes(stored(store, CHANGE))
    if (progress := Progress.load(store, PROGRESS)).state:  # or it would catch itself
        progress.replace(state=progress.state.replace(tagged=None)).save(store, PROGRESS)
    with np.errstate(over="ignore", invalid="ignore"):  # it may well leave the range it announced
        store.put(CHANGE, (factor * np.frombuffer(trained, np.float32)).tobytes())
        reply = turn.honest_reply()
    store.put(CHANGE, trained)
    return reply


def bad_seeds(turn: Turn) -> Message:
    """Releases seeds other than those of its masks."""

    def garble(said: Seeds) -> Seeds:
        return said.replace(seeds={site: _garbage(seed) for site, seed in said.seeds.items()})

    return _resigned(turn, Seeds, garble) if turn.step == Step.UNMASK else turn.honest_reply()


def bad_shares(turn: Turn) -> Message:
    """Deals shares that do not open, and then keeps its seeds so that the shares are needed."""

    def garble(said: Upload) -> Upload:
        shares = {to: one.replace(sealed=_garbage(one.sealed)) for to, one in said.shares.items()}
        return said.replace(shares=shares)

    if turn.step == Step.UNMASK:
        return error_reply(turn.request, "kept its seeds", Cause.DECLINED)
    return _resigned(turn, Upload, garble) if turn.step == Step.UPLOAD else turn.honest_reply()


def _resigned(
    turn: Turn, kind: type[AnyStatement], change: Callable[[AnyStatement], AnyStatement]
) -> Message:
    reply = turn.honest_reply()
    if not reply.has_error():
        party, _ = open_party(turn.folder)
        packet = records.read_packet(reply.content)
        said = change(kind.unpack(Signed.unpack(packet.message).body))
        reply.content = records.packet_records(replace(packet, message=said.sign(party.key).pack()))
    return reply


def _garbage(like: bytes) -> bytes:
    return secrets.token_bytes(len(like))
