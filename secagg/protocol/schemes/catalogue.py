"""Each scheme, by the name that a plan gives it."""

from secagg.protocol.schemes.ckks import Ckks
from secagg.protocol.schemes.interface import Scheme
from secagg.protocol.schemes.masks.scheme import Masks
from secagg.protocol.schemes.multi_key import MultiKeyCkks

SCHEMES: dict[str, Scheme] = {"mask": Masks(), "ckks": Ckks(), "mk-ckks": MultiKeyCkks()}
