"""The ClientApp of an experiment. It is an ordinary Flower client but for its one mod."""

from functools import lru_cache
from pathlib import Path

from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from secagg import SecureMod
from secagg.training.config import Config
from secagg.training.task import Task, load_task

from .attacks import load_attack


def build(config: Config, federation: Path) -> ClientApp:
    app = ClientApp(mods=[SecureMod(federation)])
    attack = load_attack(config.attack)
    config_json = config.model_dump_json()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        task, site = _task(config_json), int(context.node_config["partition-id"])
        model = {name: a.numpy() for name, a in message.content.array_records["arrays"].items()}
        round_ = int(str(message.content.config_records["config"]["server-round"]))
        trained, metrics = task.train(model, site, round_)
        if site >= config.sites - config.attack.count:
            trained = attack(model, trained)
        arrays = ArrayRecord({name: Array(values) for name, values in trained.items()})
        scores = MetricRecord({**metrics, "num-examples": task.weights[site]})
        return Message(RecordDict({"arrays": arrays, "metrics": scores}), reply_to=message)

    return app


# The engine hands a worker the app anew with every message, and data takes seconds to load.
@lru_cache(maxsize=1)
def _task(config_json: str) -> Task:
    return load_task(Config.model_validate_json(config_json))
