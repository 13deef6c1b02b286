"""What a process sets before it imports Flower, Ray or PyTorch."""

import atexit
import gc

# Without these, Flower and Ray call out.
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
RAY_BEYOND_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, on Linux too
SWITCHES = OFFLINE | {RAY_BEYOND_LOOPBACK: "0"}
# Ray passes a longer message through its object store, which at 100 kB costs more than it saves.
RAY_DEFAULTS = {"RAY_max_direct_call_object_size": str(2**20)}
THIS_MACHINE = "local"  # in place of a cluster's address: a new Ray, never one that is running


def spare_the_collector() -> None:
    """Full collections among those libraries' objects took a quarter of a process's start."""
    gc.set_threshold(5000, 50, 100)
    atexit.register(gc.freeze)
