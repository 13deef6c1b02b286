"""A simulation's messages leave at once, and nothing else in Flower is woken."""

import threading

from secagg.transports.flower.simulation import deliver_now
from tests.test_project import output_of

# After a first trip, Flower's thread sleeps for an hour where it would sleep for 0.1 s.
TRIPS_WHILE_FLOWER_SLEEPS = """
import threading, time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from secagg.transports.flower.simulation import deliver_now
from secagg.transports.flower.transport import round_trips

client, server = ClientApp(), ServerApp()
client.train()(lambda message, _: Message(RecordDict(), reply_to=message))
wait, asleep = threading.Event.wait, threading.Semaphore(0)

def oversleep(event, timeout=None):
    if "add_messages_to_queue" in threading.current_thread().name:
        asleep.release()
        timeout = 3600
    return wait(event, timeout)

@server.main()
def ask(grid, _):
    def trip(timeout):
        messages = [Message(RecordDict(), node, "train") for node in grid.get_node_ids()]
        return [type(reply).__name__ for _, reply in round_trips(grid, messages, timeout)]

    while len(grid.get_node_ids()) < 2:
        time.sleep(0.1)
    trip(None), trip(None)
    threading.Event.wait = oversleep
    asleep.acquire()
    print(*trip(60), flush=True)
    threading.Event.wait = wait
    deliver_now()

pool = {"init_args": {"address": "local", "num_cpus": 1}, "client_resources": {"num_cpus": 1}}
run_simulation(server, client, 2, backend_config=pool)
"""


def test_a_request_does_not_wait_for_flowers_next_look(tmp_path):
    shown = output_of(["python", "-c", TRIPS_WHILE_FLOWER_SLEEPS], tmp_path)
    assert shown.split().count("RecordDict") == 2


def test_only_a_bounded_sleep_of_that_one_thread_is_cut_short():
    stop, patched, woke, seen = threading.Event(), threading.Event(), threading.Event(), []

    def add_messages_to_queue(event):
        patched.wait()
        seen.append(event.wait(3600))
        woke.set()
        seen.append(event.wait())

    sleeper = threading.Thread(target=add_messages_to_queue, args=(stop,), daemon=True)
    sleeper.start()
    deliver_now()
    assert not stop.wait(0)  # which must leave the call to the sleeper
    patched.set()
    assert woke.wait(10)
    stop.set()
    sleeper.join(10)
    assert seen == [False, True]
