"""The processor time of one request to the SuperLink, with and without its control layers."""

import asyncio
import time
from statistics import median
from unittest.mock import patch

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.proto.fleet_pb2 import ActivateNodeRequest, ActivateNodeResponse, PullMessagesRequest

from secagg.services.flower_runtime import superlink
from secagg.services.flower_runtime.node_auth import public_pem, signed_headers

REQUESTS, TURNS = 100, 7


async def poller(link):
    """Return a function that polls as a new node, and gives the milliseconds of one request."""
    key = ec.generate_private_key(ec.SECP384R1())
    headers = signed_headers(key) | {"content-type": "application/protobuf"}
    transport = httpx.ASGITransport(link.app)
    http = httpx.AsyncClient(transport=transport, base_url="http://link/v1/fleet", headers=headers)
    activation = ActivateNodeRequest(public_key=public_pem(key), heartbeat_interval=600)
    answer = await http.post("activate-node", content=activation.SerializeToString())
    node = {"node_id": ActivateNodeResponse.FromString(answer.content).node_id}
    pull = PullMessagesRequest(node=node).SerializeToString()

    async def poll():
        started = time.process_time()
        for _ in range(REQUESTS):
            (await http.post("pull-messages", content=pull)).raise_for_status()
        return (time.process_time() - started) / REQUESTS * 1000

    return poll


async def main():
    lean = await poller(superlink.SuperLink(lambda *_: None))
    with patch.object(superlink, "_spare_control_middleware"):
        whole = await poller(superlink.SuperLink(lambda *_: None))
    turns = [(await lean(), await whole()) for _ in range(TURNS)]
    ours, flowers = map(median, zip(*turns, strict=True))
    print(f"{ours:.1f} ms without the layers, {flowers:.1f} ms with them: {flowers / ours:.2f}×")


if __name__ == "__main__":
    asyncio.run(main())
