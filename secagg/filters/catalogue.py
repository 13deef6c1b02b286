"""The rule that a plan names, held to the form that a ruling must have."""

import math
from collections.abc import Callable

from secagg.errors import ConfigError, printable
from secagg.filters.auto import auto
from secagg.filters.histograms import HISTOGRAMS, histograms
from secagg.filters.observation import Observation, Rule, Ruling
from secagg.filters.plugins import Options, load_plugin
from secagg.filters.rules import foolsgold, krum_sites, multi_krum, norm

NO_FILTER = "none"

_RULES: dict[str, Callable[..., Ruling]] = {
    NO_FILTER: lambda seen: Ruling(),
    "auto": auto,
    HISTOGRAMS: histograms,
    "norm": norm,
    "multi-krum": multi_krum,
    "foolsgold": foolsgold,
}


def check_rule(name: str, options: Options, sites: int) -> None:
    load_rule(name, options)
    if name == "multi-krum" and sites < (needed := krum_sites(int(options.get("attackers", 1)))):
        raise ConfigError(
            f"filter.options.attackers: multi-krum needs 2 × attackers + 3 = {needed} sites, "
            f"and there are {sites}"
        )


def load_rule(name: str, options: Options) -> Rule:
    rule = load_plugin("filter.rule", name, options, _RULES)

    def checked(seen: Observation) -> Ruling:
        try:
            ruling = rule(seen)
            rejected = {str(site): printable(str(why)) for site, why in ruling.rejected.items()}
            memory = {str(key): float(value) for key, value in ruling.memory.items()}
        except Exception as error:
            raise ConfigError(f"filter.rule: {name} did not give a Ruling: {error!r}") from error
        if not rejected.keys() <= set(seen.sites):
            raise ConfigError(f"filter.rule: {name} rejected a site that it was not shown")
        if not all(map(math.isfinite, memory.values())):
            raise ConfigError(f"filter.rule: {name} put NaN or infinity in its memory")
        return Ruling(rejected, memory)

    return checked
