"""One round of a tiny Flower app, on the public API alone, so that any release can run it."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from secagg import SecureMod, SecureStrategy


def run_a_round(make_grid, coordinator, sites, audit=None):
    """Return the mean of the sites' models, which hold 10, 11, 12 and so on."""

    def secure(message, context, call_next):
        return SecureMod(sites[context.node_config["partition-id"]])(message, context, call_next)

    app = ClientApp(mods=[secure])

    @app.train()
    def train(message, context):
        arrays = _model(10 + context.node_config["partition-id"])
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 20})})
        return Message(content, reply_to=message)

    strategy = SecureStrategy(FedAvg(fraction_evaluate=0), coordinator, audit=audit)
    result = strategy.start(make_grid(app, len(sites)), _model(0), num_rounds=1)
    return result.arrays["x"].numpy()


def _model(value):
    return ArrayRecord({"x": Array(np.full(8, value, np.float32))})
