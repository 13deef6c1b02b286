"""Federated learning with updates that are hidden, authenticated and filtered."""

from importlib import import_module
from typing import TYPE_CHECKING

from secagg.errors import RoundAborted, SecAggError

if TYPE_CHECKING:
    from secagg.engines.in_memory import InMemoryFederation as InMemoryFederation
    from secagg.enrolment.provisioning import provision as provision
    from secagg.filters.observation import Observation as Observation
    from secagg.filters.observation import Ruling as Ruling
    from secagg.training.task import Task as Task
    from secagg.transports.flower.mod import SecureMod as SecureMod
    from secagg.transports.flower.strategy import SecureStrategy as SecureStrategy
    from secagg.transports.flower.workflow import SecureWorkflow as SecureWorkflow

# Importing Flower takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "InMemoryFederation": "secagg.engines.in_memory",
    "Observation": "secagg.filters.observation",
    "Ruling": "secagg.filters.observation",
    "SecureMod": "secagg.transports.flower.mod",
    "SecureStrategy": "secagg.transports.flower.strategy",
    "SecureWorkflow": "secagg.transports.flower.workflow",
    "Task": "secagg.training.task",
    "provision": "secagg.enrolment.provisioning",
}
__all__ = ["RoundAborted", "SecAggError", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'secagg' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
