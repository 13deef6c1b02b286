"""Simulated dropouts and stragglers. This mod comes before SecureMod, as the network would."""

from dataclasses import dataclass

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from secagg.config.schema import Config
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import SITE_STEPS, Step
from secagg.transports.flower import records
from secagg.transports.flower.failures import error_reply

_MAY_VANISH_AT = (Step.UPLOAD, Step.CONFIRM, Step.UNMASK)


@dataclass(frozen=True)
class FaultMod:
    config: Config

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if records.HEADER in message.content and (fault := self._fault(message, context)):
            return error_reply(message, fault, Cause.ABSENT)
        return call_next(message, context)

    def _fault(self, message: Message, context: Context) -> str | None:
        packet, faults = records.read_packet(message.content), self.config.faults
        if packet.step not in SITE_STEPS or message.metadata.message_type == records.TALLY:
            return None
        site = int(context.node_config["partition-id"])
        rng = np.random.default_rng([self.config.seed, site, packet.round, 2])
        draw, vanishes_at = rng.random(), _MAY_VANISH_AT[rng.integers(len(_MAY_VANISH_AT))]
        if draw < faults.stragglers:
            return "late: a simulated straggler"
        silent = SITE_STEPS[SITE_STEPS.index(vanishes_at) :]
        dropped = draw < faults.stragglers + faults.dropouts and packet.step in silent
        return "vanished: a simulated dropout" if dropped else None
