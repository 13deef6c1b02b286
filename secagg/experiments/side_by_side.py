"""The worker that runs a sweep on Ray: each run on one core, as many at once as there are."""

from pathlib import Path

from secagg.engines.supervised import Event, Order
from secagg.engines.worker import Send, carry_out
from secagg.experiments.runner import failure_of_run


def _run_all(order: Order, scratch: Path, send: Send) -> None:
    # Imported only now, so that nothing that they print can be mistaken for an event.
    import ray
    from ray.exceptions import RayError

    from secagg.engines import cluster

    cluster.connect(order.ray, order.out, order.configs.values())
    # A run whose process or node dies goes on once more, from its checkpoint.
    run = ray.remote(max_retries=1, **cluster.worker_resources())(failure_of_run)
    waiting = {run.remote(each, order.out / name): name for name, each in order.configs.items()}
    while waiting:
        (done,), _ = ray.wait(list(waiting))
        try:
            failure = ray.get(done)
        except RayError as error:
            failure = f"its process or node was lost ({type(error).__name__})"
        send(Event(ended=(waiting.pop(done), failure)))


if __name__ == "__main__":
    carry_out(_run_all)
