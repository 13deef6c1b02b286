"""How many of Ray's workers a simulation takes."""

import pytest

from tests.test_project import output_of

# The server counts the cores that are taken, once a node has answered.
THREE_SITES_ON_SIX_CORES = """
import time
from types import SimpleNamespace as Fields
import ray
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from secagg.engines import simulation

client, server = ClientApp(), ServerApp()
client.train()(lambda message, _: Message(RecordDict(), reply_to=message))

@server.main()
def count(grid, _):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    grid.send_and_receive([Message(RecordDict(), nodes[0], "train")])
    print("taken:", 6 - int(ray.available_resources().get("CPU", 0)))

ray.init("local", num_cpus=6, include_dashboard=False)
simulation.serve(Fields(client=client, server=server, job=Fields(config=Fields(sites=3))))
"""


@pytest.mark.long
def test_a_simulation_takes_no_more_workers_than_it_has_sites(tmp_path):
    assert "taken: 3" in output_of(["python", "-c", THREE_SITES_ON_SIX_CORES], tmp_path)
