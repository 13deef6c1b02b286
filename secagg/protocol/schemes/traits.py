"""The schemes' names, and the few facts about each that a plan depends on."""

from dataclasses import dataclass
from typing import Literal

SchemeName = Literal["mask", "ckks", "mk-ckks"]


@dataclass(frozen=True)
class Traits:
    """What a scheme needs of a federation."""

    title: str  # as in "a round under CKKS"
    pair_secrets: bool  # whether sites share a secret with each neighbour
    key_holder: bool  # whether a referee holds a key that could open any one update
    blame: bool = False  # whether a site can prove what its seeds added to its sketch


TRAITS: dict[str, Traits] = {
    "mask": Traits("masks", pair_secrets=True, key_holder=False, blame=True),
    "ckks": Traits("CKKS", pair_secrets=False, key_holder=True),
    "mk-ckks": Traits("multi-key CKKS", pair_secrets=True, key_holder=False),
}


def needs_referee(scheme: object) -> bool:
    """Return whether the scheme implies a referee. A name that is no scheme's does not."""
    return any(name == scheme and traits.key_holder for name, traits in TRAITS.items())
