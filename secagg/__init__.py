"""Federated learning with updates that are hidden, authenticated and filtered."""

from importlib import import_module
from typing import TYPE_CHECKING

from secagg.errors import RoundAborted, SecAggError

if TYPE_CHECKING:
    from secagg_clients.task import Task

    from secagg.federation.in_memory import InMemoryFederation
    from secagg.federation.provisioning import provision
    from secagg.filters.observation import Observation, Ruling
    from secagg.flower.mod import SecureMod
    from secagg.flower.strategy import SecureStrategy

__all__ = [
    "InMemoryFederation",
    "Observation",
    "RoundAborted",
    "Ruling",
    "SecAggError",
    "SecureMod",
    "SecureStrategy",
    "Task",
    "provision",
]

# Importing Flower takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "InMemoryFederation": "secagg.federation.in_memory",
    "Observation": "secagg.filters.observation",
    "Ruling": "secagg.filters.observation",
    "SecureMod": "secagg.flower.mod",
    "SecureStrategy": "secagg.flower.strategy",
    "Task": "secagg_clients.task",
    "provision": "secagg.federation.provisioning",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'secagg' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
