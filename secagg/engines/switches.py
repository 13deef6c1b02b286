"""What a process sets before it imports Flower, Ray or PyTorch."""

import atexit
import gc

# Without these, Flower and Ray call out.
SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then listens on loopback alone, on Linux too
}


def spare_the_collector() -> None:
    """Full collections among those libraries' objects took a quarter of a process's start."""
    gc.set_threshold(5000, 50, 100)
    atexit.register(gc.freeze)
