"""The ClientApp of an experiment. An honest site is an ordinary Flower client but for its mod."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from secagg import SecureMod
from secagg.errors import PeerError
from secagg.protocol.plan import COORDINATOR
from secagg.tensors.layout import Tensors
from secagg.training.config import Config

from .adversary import Adversary, load_attack, load_cheat
from .cheats import CheatMod
from .coalition import moved
from .task import Classification


def build(config: Config, federation: Path) -> ClientApp:
    load_attack(config)  # so that a mistake stops the run before it starts
    first_hostile = config.sites - config.attack.count
    mods: list[Mod] = [SecureMod(federation)]
    if cheat := load_cheat(config):
        mods.insert(0, CheatMod(cheat, federation, first_hostile))
    app = ClientApp(mods=mods)
    config_json = config.model_dump_json()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        task, site = _task(config_json), int(context.node_config["partition-id"])
        model = {name: a.numpy() for name, a in message.content.array_records["arrays"].items()}
        round_ = int(str(message.content.config_records["config"]["server-round"]))
        # The sketch of a far smaller model would give away the whole update.
        if _shapes(model) != _shapes(task.initial_model()):
            raise PeerError(COORDINATOR, "sent another model than the one in the plan")
        trained, metrics = task.train(model, site, round_)
        if site >= first_hostile:
            with np.errstate(over="ignore", invalid="ignore"):  # an attack may mean to overflow
                updates = _adversary(config_json, federation).updates(model, round_)
                trained = moved(model, updates[site - first_hostile])
        arrays = ArrayRecord({name: Array(values) for name, values in trained.items()})
        scores = MetricRecord({**metrics, "num-examples": task.weights[site]})
        return Message(RecordDict({"arrays": arrays, "metrics": scores}), reply_to=message)

    return app


def _shapes(model: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in model.items()}


# The engine hands a worker the app anew with every message, and data takes seconds to load.
@lru_cache(maxsize=1)
def _task(config_json: str) -> Classification:
    return Classification(Config.model_validate_json(config_json))


@lru_cache(maxsize=1)
def _adversary(config_json: str, federation: Path) -> Adversary:
    """It remembers earlier rounds, so each run's federation has its own."""
    task = _task(config_json)
    return Adversary(Config.model_validate_json(config_json), task, task.weights)
