"""The hash of the code that a site would run for a plan, which its policy can pin."""

from importlib.util import find_spec
from pathlib import Path

from secagg.errors import ConfigError, printable
from secagg.identity.evidence import hash_sources
from secagg.protocol.policy import Policy
from secagg.training.config import Config

_OWN = ("secagg", "secagg_clients")


def code_hash(config: Config) -> str:
    """It covers secagg and each package that the plan names, and runs none of them."""
    return hash_sources({name: _sources(name) for name in sorted({*_OWN, *config.site_packages})})


def require_pinned(config: Config, policy: Policy) -> str:
    found = code_hash(config)
    if policy.code is None and not config.site_packages:
        return found
    if found not in (policy.code or ()):
        what = (
            f"the plan runs {printable(config.site_packages[0])}"
            if policy.code is None
            else "the code has changed"
        )
        raise ConfigError(
            f"{what}, and the policy does not pin it: once you have checked the code, "
            f'put code = ["{found}"] in policy.toml'
        )
    return found


def _sources(package: str) -> list[Path]:
    # For a name with no dot, finding a module imports nothing.
    spec = find_spec(package) if package.isidentifier() else None
    if spec and spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    if spec and spec.has_location and spec.origin:
        return [Path(spec.origin)]
    raise ConfigError(
        f"the plan runs {printable(package)}, whose source is not here: install it, "
        "or add its folder to PYTHONPATH"
    )
