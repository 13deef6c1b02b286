"""SCAFFOLD at a site: its control variate, which never leaves it.

The coordinator's variate is the mean of the sites' only if each site keeps a new one just when its
update was counted. So every request lists, for each site, the last request in which that was so.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load

from secagg.crypto.hashing import DIGEST_BYTES
from secagg.errors import PeerError, SiteFault
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.site.machine import OF_A_RUN
from secagg.protocol.store import Store
from secagg.storage.model_file import model_bytes
from secagg.storage.party_folder import open_party
from secagg.tensors.layout import Tensors, specs_of
from secagg.training.trainer import Trained

COUNTED = "counted"  # the list's key among the settings
NEVER = bytes(DIGEST_BYTES)
_KEYS = (f"{OF_A_RUN}/control/a", f"{OF_A_RUN}/control/b")  # the one that counts, and the newest


@dataclass(frozen=True)
class Control:
    """What a request holds for SCAFFOLD. The whole cohort is given the same."""

    mean: Tensors  # the coordinator's variate
    request: bytes  # the request's digest, under which the new variate is kept


def train_with_control(
    folder: Path,
    parameters: Tensors,
    control: Control,
    counted: object,
    reach: float,
    train: Callable[[Tensors], Trained],
) -> Trained:
    """Call `train` with the correction to each gradient, and keep the site's new variate.

    `parameters` are the model's at the round's start, and `reach` is its steps times their rate.
    """
    party, store = open_party(folder)
    if sorted(specs_of(control.mean)) != sorted(specs_of(parameters)):
        raise PeerError(COORDINATOR, "sent a control variate that does not fit the model")
    if not (isinstance(counted, list) and len(counted) == len(party.plan.sites)):
        raise PeerError(COORDINATOR, "did not say in which round each site last counted")
    # Sites that go on from one round nearly cancel their gradients. If all did so but one, which
    # was sent back to another round, their sum would be that one's update.
    fewest = max(party.plan.min_sites, party.policy.min_sites)
    if max(map(counted.count, counted)) < fewest:
        raise PeerError(COORDINATOR, f"says that no round has counted {fewest} sites together")
    own, spare = _stored(store, counted[list(party.plan.sites).index(party.name)])
    correction = {name: mean - own.get(name, 0) for name, mean in control.mean.items()}
    trained, metrics = train(correction)
    new = {
        name: np.asarray((old - trained[name]) / reach - correction[name])
        for name, old in parameters.items()
    }
    store.put(spare, control.request + model_bytes(new))
    return trained, metrics


def _stored(store: Store, request: object) -> tuple[Tensors, str]:
    """Return the variate that this request left, and the key that is free for the next."""
    if request == NEVER:
        store.erase(_KEYS[1])
        return {}, _KEYS[0]
    for key, other in (_KEYS, _KEYS[::-1]):
        if (data := bytes(store.get(key) or b""))[:DIGEST_BYTES] == request and data:
            return load(data[DIGEST_BYTES:]), other
    raise SiteFault("it lacks its control variate from the round in which it last counted")
