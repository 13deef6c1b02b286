"""The ClientApp of an experiment. A site is an ordinary Flower client, with SecureMod as a mod."""

from pathlib import Path

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from secagg import SecureMod
from secagg.attacks.mods import with_attacks
from secagg.config.schema import Config
from secagg.tensors.layout import Tensors
from secagg.training.control_variates import Control
from secagg.training.site import Settings, SiteTraining
from secagg.transports.flower.records import (
    TALLY,
    array_record,
    array_records,
    control_in,
    request_digest,
    sole_tensors,
)


def build(config: Config, federation: Path) -> ClientApp:
    """Return the app that every site runs. `federation` is the folder with the sites' keys."""
    protection = [] if config.baseline else [SecureMod(federation)]
    # With no attackers or faults to simulate, `mods=protection` is all that is needed.
    app = ClientApp(mods=with_attacks(protection, config, federation))
    training = SiteTraining(config, federation, lends=bool(protection))

    @app.train()
    def train(message: Message, context: Context) -> Message:
        """Reply with the model after local training. SecureMod hides it before it leaves."""
        model, metrics = training.train(*_request(message, context), _control(message))
        content = RecordDict({**array_records(model), "metrics": MetricRecord({**metrics})})
        return Message(content, reply_to=message)

    @app.query(TALLY.removeprefix("query."))
    def tally(message: Message, context: Context) -> Message:
        """Reply with this site's part of a sum of statistics or scores, which is hidden too."""
        part = training.tally(*_request(message, context))
        return Message(RecordDict({"arrays": array_record(part)}), reply_to=message)

    return app


def _control(message: Message) -> Control | None:
    """Return what the coordinator sent for SCAFFOLD, if anything."""
    mean = control_in(message.content)
    return Control(mean, request_digest(message)) if mean else None


def _request(message: Message, context: Context) -> tuple[int, Tensors, Settings]:
    """Return this site's number, and the model and the settings that the coordinator sent."""
    site = int(context.node_config["partition-id"])
    return site, sole_tensors(message.content), message.content.config_records["config"]
