"""The protocol's requests and replies, carried over a Flower Grid."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from secagg.errors import VerificationError
from secagg.flower import records
from secagg.flower.mod import REFUSED
from secagg.protocol.coordinator.exchange import Failure, Reply
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.5
_CLOSE_TIMEOUT = (
    5.0  # nothing depends on the answer, and a site that is late still gets the request
)


@dataclass(frozen=True)
class GridTransport:
    """An address is a node id. Flower routes by `message_type`, so it must be one the app has."""

    grid: Grid
    message_type: str
    timeout: float | None
    instructions: RecordDict
    weight_key: str

    def exchange(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Reply]]:
        step = next(iter(requests.values())).step
        timeout = math.inf if self.timeout is None else self.timeout
        timeout = min(timeout, _CLOSE_TIMEOUT) if step == Step.CLOSE else timeout
        waiting: dict[str, str] = {}
        for address, packet in requests.items():
            if ids := list(self.grid.push_messages([self._message(address, packet)])):
                waiting[ids[0]] = address
            else:
                yield address, Failure("vanished")
        started = time.monotonic()
        while waiting:
            elapsed = time.monotonic() - started
            # Uploads are pulled singly, so that only one of them is in memory at a time.
            batches = [[one] for one in waiting] if step == Step.UPLOAD else [list(waiting)]
            for batch in batches:
                yield from self._pull(batch, waiting)
            if elapsed >= timeout:
                break
            if waiting:
                time.sleep(min(max(elapsed / 20, _FIRST_PAUSE), _LONGEST_PAUSE))
        for address in waiting.values():
            yield address, Failure(f"late: no reply within {timeout:g} s")

    def _message(self, address: str, packet: Packet) -> Message:
        content = records.packet_records(packet, self.weight_key)
        if packet.step == Step.TRAIN:
            content.update(self.instructions)
        return Message(content, int(address), self.message_type)

    def _pull(self, ids: list[str], waiting: dict[str, str]) -> Iterator[tuple[str, Reply]]:
        for message in self.grid.pull_messages(ids):
            # Flower does not verify `src_node_id`, so a reply goes by the request that it answers.
            if address := waiting.pop(message.metadata.reply_to_message_id, None):
                yield address, _reply(message)


def _reply(message: Message) -> Reply:
    if not message.has_error():
        try:
            return records.read_packet(message.content)
        except VerificationError:
            return Failure("answered outside the protocol: its ClientApp needs SecureMod")
    if message.error.code == ErrorCode.NODE_UNAVAILABLE:
        return Failure("vanished")
    if message.error.code == REFUSED:
        return Failure(str(message.error.reason))
    return Failure(f"failed outside SecureMod, which must be its first mod: {message.error.reason}")
