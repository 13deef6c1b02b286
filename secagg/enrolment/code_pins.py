"""The code that a plan would have a party run, which its policy must pin."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from secagg.crypto.hashing import digest
from secagg.errors import ConfigError, printable
from secagg.identity.evidence import hash_sources
from secagg.protocol.policy import Policy

_OWN = ("secagg", "secagg_clients")
_HASH = "sha256:"


class Unpinned(ConfigError):
    """A party's policy does not allow the code that it would have to run."""


def import_strings(*names: str) -> list[str]:
    """Return those of the names that are import strings, and so not built in."""
    return [name for name in names if ":" in name]


def search_code_in(party: Path) -> None:
    """Let imports find modules in the party's `code/` folder, after installed ones."""
    if (place := str(party.absolute() / "code")) not in sys.path:
        sys.path.append(place)


def code_hash(imports: Sequence[str]) -> str:
    """Return the hash of secagg, the import strings and their packages, without running any."""
    packages = {name.partition(":")[0].partition(".")[0] for name in imports}
    sources = (_package_hash(package) for package in sorted({*_OWN, *packages}))
    # A module leads to all that it imports, so which function is named matters too.
    return _HASH + digest("code", len(imports), *imports, *sources).hex()


def require_pinned(imports: Sequence[str], policy: Policy) -> None:
    """Raise unless the policy pins the code: by its hash, or else by each import string."""
    pins = policy.code or []
    if any(pin.startswith(_HASH) for pin in pins):
        if code_hash(imports) in pins:
            return
        cause = f"the code has changed{f' (it runs {_listed(imports)})' if imports else ''}"
    elif unpinned := [name for name in imports if name not in pins]:
        cause = f"the plan runs {_listed(unpinned)}"
    else:
        return
    raise Unpinned(
        f"{cause}, and the policy does not pin it: once you have checked the code, "
        f'put code = ["{code_hash(imports)}"] in policy.toml'
    )


def _listed(imports: Sequence[str]) -> str:
    return " and ".join(map(printable, imports))


# Taken once, since a process goes on running what it imported, whatever is installed later.
@cache
def _package_hash(package: str) -> str:
    spec = find_spec(package) if package.isidentifier() else None  # with no dot, it imports nothing
    if spec and spec.submodule_search_locations:
        return hash_sources(map(Path, spec.submodule_search_locations))
    if spec and spec.has_location and spec.origin:
        return hash_sources([Path(spec.origin)])
    raise ConfigError(
        f"the plan runs {printable(package)}, whose source is not here: install it, "
        "or put it in this folder's code/"
    )
