"""The Flower mods that make some sites of an honest ClientApp hostile or unreliable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from flwr.app import Context, Message, MessageType

from secagg.attacks.adversary import Adversary, load_attack, load_cheat
from secagg.attacks.cheats import CheatMod, without_passenger
from secagg.attacks.coalition import apply_update
from secagg.config.schema import Config
from secagg.filters.catalogue import NO_FILTER
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import RIDES, SITE_STEPS, Step
from secagg.training.site import cached_trainer
from secagg.transports.flower import records
from secagg.transports.flower.failures import error_reply
from secagg.transports.flower.records import (
    ClientAppCallable,
    array_records,
    category,
    sole_tensors,
)

Mod = Callable[[Message, Context, ClientAppCallable], Message]


def with_attacks(protection: Sequence[Mod], config: Config, federation: Path) -> list[Mod]:
    """Return the app's mods: `protection`, and around it those that the config's drill needs.

    Faults and cheats act on the protocol's messages, so they go outside. Poisoning goes inside, so
    that a poisoned update is hidden and filtered like any other.
    """
    load_attack(config)  # so that a mistake stops the run before it starts
    mods, first_hostile = list(protection), config.sites - config.attack.count
    if protection and (cheat := load_cheat(config)):
        mods.insert(0, CheatMod(cheat, federation, first_hostile))
    if config.faults.dropouts or config.faults.stragglers:
        mods.insert(0, FaultMod(config))
    if protection and config.attack.name == "false-sketch" and config.filter.rule != NO_FILTER:
        return mods  # its cheat scales the update, once the honest one's sizes are announced
    return [*mods, PoisonMod(config.model_dump_json(), federation, first_hostile)]


@dataclass(frozen=True)
class PoisonMod:
    """This mod replaces the model that a hostile site has trained with the attack's."""

    config_json: str
    federation: Path
    first_hostile: int

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        reply, site = call_next(message, context), int(context.node_config["partition-id"])
        if site >= self.first_hostile and category(message) == MessageType.TRAIN:
            model = sole_tensors(message.content)
            round_ = int(str(message.content.config_records["config"]["server-round"]))
            with np.errstate(over="ignore", invalid="ignore"):  # an attack may mean to overflow
                adversary = _adversary(self.config_json, self.federation)
                update = adversary.updates(model, round_)[site - self.first_hostile]
                poisoned = apply_update(adversary.trainer.origin(model), update)
            reply.content.update(array_records(poisoned))
        return reply


@lru_cache(maxsize=1)
def _adversary(config_json: str, federation: Path) -> Adversary:
    """Return this process's adversary. It remembers earlier rounds, so each run has its own."""
    trainer = cached_trainer(config_json, federation)
    return Adversary(trainer.config, trainer, trainer.weights)


_MAY_VANISH_AT = (Step.UPLOAD, Step.CONFIRM, Step.UNMASK)


@dataclass(frozen=True)
class FaultMod:
    config: Config

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if records.HEADER not in message.content or message.metadata.message_type == records.TALLY:
            return call_next(message, context)
        packet, site = records.read_packet(message.content), context.node_config["partition-id"]
        fault = partial(self._fault, int(site), packet.round)
        if found := fault(packet.step):
            return error_reply(message, found, Cause.ABSENT)
        reply = call_next(message, context)
        return without_passenger(reply) if fault(RIDES.get(packet.step, "")) else reply

    def _fault(self, site: int, round_: int, step: str) -> str | None:
        if step not in SITE_STEPS:
            return None
        faults, rng = self.config.faults, np.random.default_rng([self.config.seed, site, round_, 2])
        draw, vanishes_at = rng.random(), _MAY_VANISH_AT[rng.integers(len(_MAY_VANISH_AT))]
        if draw < faults.stragglers:
            return "late: a simulated straggler"
        silent = SITE_STEPS[SITE_STEPS.index(vanishes_at) :]
        dropped = draw < faults.stragglers + faults.dropouts and step in silent
        return "vanished: a simulated dropout" if dropped else None
