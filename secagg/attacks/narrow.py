"""Attacks that leave an update honest, but for one tensor on which they spend all their length."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import numpy as np

from secagg.attacks.basic import Size, lengths, unit
from secagg.attacks.coalition import Coalition, Vectors
from secagg.errors import ConfigError

_SHOWN = 8  # names in an error


def one_tensor(sites: Coalition, *, tensor: str = "*", length: Size = 2) -> Vectors:
    """Return each site's own update, with its change to one parameter reversed and stretched.

    That is the last parameter that matches `tensor`, and its change becomes `length` times as long
    as the site's honest change to all of them.
    """
    place = sites.tensors[_matching(tensor, sites.parameters, "parameter")[-1]]
    updates = sites.train()
    own = updates[:, place]
    # Training may leave a tensor as it was, and then there is no direction to reverse.
    aim = np.where(lengths(own) > 0, -own, sites.rng.standard_normal(own.shape))
    updates[:, place] = length * _usual_lengths(sites, updates) * unit(aim)
    return updates


def running_statistics(
    sites: Coalition, *, tensor: str = "*running_var", length: Size = 2
) -> Vectors:
    """Return each site's own update, but with all of one layer's variances or means lowered alike.

    They are the first buffer that matches `tensor`, and their change is as long as in `one_tensor`.
    """
    buffers = [name for name in sites.tensors if name not in sites.parameters]
    place = sites.tensors[_matching(tensor, buffers, "buffer")[0]]
    updates = sites.train()
    aim = -np.ones_like(updates[:, place])
    updates[:, place] = length * _usual_lengths(sites, updates) * unit(aim)
    return updates


def _usual_lengths(sites: Coalition, updates: Vectors) -> Vectors:
    return lengths(np.hstack([updates[:, place] for place in sites.parameters.values()]))


def _matching(pattern: str, names: Collection[str], kind: str) -> list[str]:
    if found := [name for name in names if name == pattern or fnmatchcase(name, pattern)]:
        return found
    raise ConfigError(
        f"attack.options.tensor: no {kind} of the model matches {pattern!r}; "
        f"it has {_some(names) or 'none'}"
    )


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    if len(listed) > _SHOWN:
        listed[_SHOWN // 2 : -_SHOWN // 2] = ["..."]
    return ", ".join(listed)
