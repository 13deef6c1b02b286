"""A `NumPyClient` app on Flower's older API. The three marked lines secure it."""

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow
from flwr.simulation import run_simulation
from sklearn.datasets import load_digits

import secagg

SITES, ROUNDS = 5, 5


class Client(NumPyClient):
    """Logistic regression on one site's share of the digits, of which 60 are held out."""

    def __init__(self, site):
        images, labels = load_digits(return_X_y=True)
        self.inputs, self.labels = images[site::SITES] / 16, labels[site::SITES]

    def probabilities(self, parameters, rows):
        odds = np.exp(self.inputs[rows] @ parameters[0] + parameters[1])
        return odds / odds.sum(axis=1, keepdims=True)

    def fit(self, parameters, config):
        weight, bias = parameters
        for rows in np.array_split(np.arange(60, len(self.labels)), 20):
            errors = self.probabilities([weight, bias], rows) - np.eye(10)[self.labels[rows]]
            weight = weight - 0.5 * self.inputs[rows].T @ errors / len(rows)
            bias = bias - 0.5 * errors.mean(axis=0)
        return [weight, bias], len(self.labels) - 60, {}

    def evaluate(self, parameters, config):
        found, labels = self.probabilities(parameters, slice(60)), self.labels[:60]
        loss = -np.log(found[np.arange(60), labels]).mean()
        return float(loss), 60, {"accuracy": float((found.argmax(axis=1) == labels).mean())}


def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()


def mean_accuracy(replies):
    return {"accuracy": np.mean([metrics["accuracy"] for _, metrics in replies])}


secagg.provision("fed", sites=SITES)  # 1
client = ClientApp(client_fn, mods=[secagg.SecureMod("fed")])  # 2: was secaggplus_mod
server = ServerApp()


@server.main()
def main(grid, context):
    first = ndarrays_to_parameters([np.zeros((64, 10)), np.zeros(10)])
    strategy = FedAvg(
        min_available_clients=SITES,
        initial_parameters=first,
        evaluate_metrics_aggregation_fn=mean_accuracy,
    )
    context = LegacyContext(context, ServerConfig(num_rounds=ROUNDS), strategy)
    workflow = secagg.SecureWorkflow("fed")  # 3: was SecAggPlusWorkflow(...)
    DefaultWorkflow(fit_workflow=workflow)(grid, context)
    print(f"accuracy {context.history.metrics_distributed['accuracy'][-1][1]:.2f}")


if __name__ == "__main__":
    run_simulation(server, client, num_supernodes=SITES)
