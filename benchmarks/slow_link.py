"""A proxy on loopback that gives one site a slow link: 50 ms and 100 Mbit/s, each way.

All of its connections share that rate, and a new one costs a round trip. Nothing is lost, and
TCP's slow start is left out, so a real link is somewhat slower.
"""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

DELAY = 0.05
BYTES_PER_SECOND = 100e6 / 8
DESCRIPTION = "50 ms and 100 Mbit/s each way"

_PIECE_BYTES = 2**16
_PIECES_IN_FLIGHT = 64


class Direction:
    """One way of the link, which sends its bytes one after another."""

    def __init__(self, delay):
        self.delay, self.free_at = delay, 0.0

    async def carry(self, reader, writer):
        flying = asyncio.Queue(_PIECES_IN_FLIGHT)

        async def take():
            with suppress(OSError):
                while piece := await reader.read(_PIECE_BYTES):
                    start = max(self.free_at, time.monotonic())
                    self.free_at = start + len(piece) / BYTES_PER_SECOND
                    await flying.put((self.free_at + self.delay, piece))
            await flying.put(None)

        taking = asyncio.create_task(take())
        with suppress(OSError):
            while next_ := await flying.get():
                await asyncio.sleep(next_[0] - time.monotonic())
                writer.write(next_[1])
                await writer.drain()
        taking.cancel()
        writer.close()


async def serve(port, delay):
    up, down = Direction(delay), Direction(delay)

    async def connected(reader, writer):
        await asyncio.sleep(2 * delay)  # TCP's handshake
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            writer.close()
        else:
            await asyncio.gather(up.carry(reader, far_writer), down.carry(far_reader, writer))

    server = await asyncio.start_server(connected, "127.0.0.1", 0)
    print(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until whoever started it ends


@contextmanager
def slow_link(address, delay=DELAY):
    """Give an address at which a server on loopback is reached through a link of its own."""
    command = [sys.executable, __file__, address.rpartition(":")[2], str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as own:
        try:
            yield own.stdout.readline().strip()
        finally:
            own.kill()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2])))
