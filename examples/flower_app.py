"""An ordinary Flower app on PyTorch. The three marked lines secure it."""

import time

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

import secagg

client = ClientApp(mods=[secagg.SecureMod("fed")])  # 2
server = ServerApp()


@client.train()
def train(message, context):
    model = torch.nn.Linear(8, 1)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    torch.manual_seed(context.node_config["partition-id"])
    inputs = torch.randn(200, 8)
    for _ in range(20):
        model.zero_grad()
        (model(inputs)[:, 0] - 3 * inputs[:, 0]).square().mean().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    metrics = MetricRecord({"num-examples": len(inputs)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@server.main()
def main(grid, context):
    out = time.strftime("runs/flower-%Y%m%d-%H%M%S")
    strategy = secagg.SecureStrategy(FedAvg(fraction_evaluate=0), "fed", audit=out)  # 3
    first = ArrayRecord(torch.nn.Linear(8, 1).state_dict())
    result = strategy.start(grid, first, num_rounds=context.run_config.get("rounds", 2))
    print(f"slope {result.arrays['weight'].numpy()[0, 0]:.1f}")  # 3.0


if __name__ == "__main__":  # and not under `flwr run`, where each party brings its own "fed"
    secagg.provision("fed", sites=4, judge="sites")  # 1
    run_simulation(server, client, num_supernodes=4)
