"""An ordinary Flower app: a PyTorch network with batch norm, and sites of unequal size."""

from functools import partial

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from secagg.protocol.questions import question
from secagg.protocol.wire import RUN_BYTES
from secagg.storage.party_folder import open_party
from secagg.transports.flower.questions import sign_question

SITES = 4


def signed_question(federation, message):
    coordinator = open_party(federation / "coordinator")
    sign_question(message, partial(question, *coordinator, bytes(RUN_BYTES)))
    return message


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(6, 8, bias=False),
        torch.nn.BatchNorm1d(8),
        torch.nn.Tanh(),
        torch.nn.Linear(8, 1),
    )


def initial_arrays():
    return ArrayRecord(network().state_dict())


def client_app(mods=(), spoil=lambda site, content: content):
    app = ClientApp(mods=list(mods))

    def prepare(message, context):
        site, model = context.node_config["partition-id"], network()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        inputs = torch.randn(20 + 5 * site, 6, generator=torch.Generator().manual_seed(site))
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        return site, model, loss, MetricRecord({"loss": loss.item(), "num-examples": len(inputs)})

    @app.train()
    def train(message, context):
        site, model, loss, metrics = prepare(message, context)
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(spoil(site, content), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        site, _, _, metrics = prepare(message, context)
        return Message(spoil(site, RecordDict({"metrics": metrics})), reply_to=message)

    return app
