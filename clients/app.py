"""The ClientApp of an experiment. An honest site is an ordinary Flower client but for its mod."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from secagg import SecureMod
from secagg.attacks.adversary import Adversary, load_attack, load_cheat
from secagg.attacks.cheats import CheatMod
from secagg.attacks.coalition import moved
from secagg.attacks.faults import FaultMod
from secagg.config.schema import Config
from secagg.crypto.hashing import digest
from secagg.data.census import Statistics
from secagg.errors import Declined, PeerError
from secagg.protocol.plan import COORDINATOR, WEIGHT_KEY
from secagg.storage.party_folder import open_party, site_folder
from secagg.tensors.layout import Tensors
from secagg.training.catalogue import load_trainer
from secagg.training.trainer import Trainer
from secagg.transports.flower.records import TALLY, array_record, sole_tensors

_MOST_MEANS = 3  # a second run may have other sites, and so other means


def build(config: Config, federation: Path) -> ClientApp:
    load_attack(config)  # so that a mistake stops the run before it starts
    first_hostile = config.sites - config.attack.count
    mods: list[Mod] = [] if config.baseline else [SecureMod(federation)]
    if not config.baseline and (cheat := load_cheat(config)):
        mods.insert(0, CheatMod(cheat, federation, first_hostile))
    if config.faults.dropouts or config.faults.stragglers:
        mods.insert(0, FaultMod(config))
    app = ClientApp(mods=mods)
    key = config.model_dump_json(), federation

    @app.train()
    def train(message: Message, context: Context) -> Message:
        trainer, model, site = _briefed(key, message, context)
        round_ = int(str(message.content.config_records["config"]["server-round"]))
        trained, metrics = trainer.train(model, site, round_)
        if site >= first_hostile:
            with np.errstate(over="ignore", invalid="ignore"):  # an attack may mean to overflow
                updates = _adversary(*key).updates(model, round_)
                trained = moved(model, updates[site - first_hostile])
        scores = MetricRecord({**metrics, WEIGHT_KEY: trainer.weight(site)})
        content = RecordDict({"arrays": array_record(trained), "metrics": scores})
        return Message(content, reply_to=message)

    @app.query(TALLY.partition(".")[2])
    def tally(message: Message, context: Context) -> Message:
        trainer, model, site = _briefed(key, message, context)
        what = str(message.content.config_records["config"]["tally"])
        if what == "variances":
            _limit_probing(site_folder(federation, site), trainer.statistics)
        part = trainer.tally(what, model, site)
        return Message(RecordDict({"arrays": array_record(part)}), reply_to=message)

    return app


def _briefed(
    key: tuple[str, Path], message: Message, context: Context
) -> tuple[Trainer, Tensors, int]:
    trainer, model = _trainer(*key), sole_tensors(message.content)
    # The sketch of a far smaller model would give away the whole update.
    if _shapes(model) != _shapes(trainer.initial_model()):
        raise PeerError(COORDINATOR, "sent another model than the one in the plan")
    settings = message.content.config_records["config"]
    given = Statistics.model_validate_json(str(settings["statistics"]))
    declared = trainer.statistics.model_dump(include={"mean", "scale"})
    trainer.statistics = given.model_copy(update=declared if trainer.config.data.scaling else {})
    return trainer, model, int(context.node_config["partition-id"])


def _limit_probing(folder: Path, given: Statistics) -> None:
    """A site announces how far its values lie from the given means, which could pin its own."""
    party, store = open_party(folder)
    key, means = f"census/{party.plan.federation}", digest("means", repr(given.mean))
    seen = bytes(store.get(key) or b"")
    if means not in seen:
        if len(seen) >= _MOST_MEANS * len(means):
            raise Declined(f"it has summed variances about {_MOST_MEANS} other means in this plan")
        store.put(key, seen + means)


def _shapes(model: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in model.items()}


# The engine hands a worker the app anew with every message, and data takes seconds to load.
@lru_cache(maxsize=1)
def _trainer(config_json: str, federation: Path) -> Trainer:
    return load_trainer(Config.model_validate_json(config_json))


@lru_cache(maxsize=1)
def _adversary(config_json: str, federation: Path) -> Adversary:
    """It remembers earlier rounds, so each run's federation has its own."""
    task = _trainer(config_json, federation)
    return Adversary(Config.model_validate_json(config_json), task, task.weights)
