"""The attack that a config names, and the updates that it has the hostile sites send."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from secagg.attacks import adaptive, basic, cheats, narrow
from secagg.attacks.adaptive import AdaptiveCoalition, FilterCopy
from secagg.attacks.coalition import Coalition, Vectors, flat_update, places_in
from secagg.config.model import NETWORK
from secagg.config.schema import Config
from secagg.data.poisons import Poison
from secagg.errors import ConfigError, UpdateError
from secagg.filters.catalogue import load_rule
from secagg.filters.plugins import load_plugin
from secagg.protocol.schemes.traits import TRAITS
from secagg.tensors.layout import Tensors
from secagg.training.catalogue import load_trainer
from secagg.training.trainer import Trainer

_Catalogue = dict[str, Callable[..., Vectors]]

_RUN_THE_RULE: _Catalogue = {
    "sideways": adaptive.sideways,
    "own-sideways": adaptive.own_sideways,
    "patient-backdoor": adaptive.patient_backdoor,
}
_SEE_HONEST_UPDATES: _Catalogue = {
    "alie": basic.alie,
    "ipm": basic.ipm,
    "blurred-alie": adaptive.blurred_alie,
    "on-off": adaptive.on_off,
    **_RUN_THE_RULE,
}
_ON_ONE_TENSOR: _Catalogue = {
    "one-tensor": narrow.one_tensor,
    "running-statistics": narrow.running_statistics,
}
ATTACKS: _Catalogue = {
    "scale": basic.scale,
    "noise": basic.noise,
    "label-flip": basic.label_flip,
    "backdoor": basic.backdoor,
    "free-rider": basic.free_rider,
    "bit-flip": basic.bit_flip,
    "not-a-number": basic.not_a_number,
    **_ON_ONE_TENSOR,
    **_SEE_HONEST_UPDATES,
    # These go on to cheat in the protocol.
    "false-sketch": basic.scale,
    "bad-seeds": lambda sites: sites.train(),
    "bad-shares": lambda sites: sites.train(),
}
# These see and change only the parameters. Scaled or blurred, a variance could turn negative and a
# counter run backwards, which would test something other than what they are meant to.
_ON_PARAMETERS = set(ATTACKS.values()) - {basic.free_rider, *_ON_ONE_TENSOR.values()}
_CHEATS: dict[str, Callable[..., Any]] = {
    "false-sketch": cheats.false_sketch,
    "bad-seeds": cheats.bad_seeds,
    "bad-shares": cheats.bad_shares,
}


def load_attack(config: Config) -> partial[Vectors]:
    """Return the config's attack, with its options. It raises a ConfigError if that cannot run."""
    name = config.attack.name
    attack = partial(load_plugin("attack.name", name, config.attack.options, ATTACKS))
    if name in _SEE_HONEST_UPDATES and config.engine != "inprocess":
        raise ConfigError(
            f"attack.name: {name} must see the honest sites' updates, so it needs "
            'engine = "inprocess" or --engine inprocess'
        )
    has_seeds = TRAITS[config.aggregation.scheme].pair_secrets
    if name in ("bad-seeds", "bad-shares") and not has_seeds:
        raise ConfigError(f'attack.name: {name} needs aggregation.scheme = "mask" or "mk-ckks"')
    if config.model.kind != NETWORK and name in (*_ON_ONE_TENSOR, *_RUN_THE_RULE):
        raise ConfigError(f"attack.name: {name} is an attack on a network")
    if config.attack.count and attack.func in _ON_ONE_TENSOR.values():
        _try_on_zeros(attack, load_trainer(config))
    return attack


def _try_on_zeros(attack: Callable[[Coalition], Vectors], trainer: Trainer) -> None:
    """Run the attack with no data, so that it can object to the model's tensors."""
    model, rng = trainer.initial_model(), np.random.default_rng(0)
    places, zeros = places_in(model), flat_update(model, model)
    attack(Coalition(1, rng, places, trainer.buffers, lambda *_: zeros, range(0), range(1)))


def load_cheat(config: Config) -> cheats.Cheat | None:
    """Return how the config's attack cheats in the protocol itself, or None if it does not."""
    cheat = _CHEATS.get(config.attack.name)
    return partial(cheat, **config.attack.options) if cheat else None


class Adversary:
    """An adversary runs the config's attack for all hostile sites together, once in a round.

    Training depends only on the seed, the site and the round, so it can repeat any site's.
    """

    def __init__(self, config: Config, trainer: Trainer, weights: Sequence[float]) -> None:
        self._config = config
        self.trainer = trainer
        self._attack = load_attack(config)
        self.filter_copy = FilterCopy(load_rule(config.filter.rule, config.filter.options), weights)
        self._latest: tuple[int, Vectors] | None = None

    def updates(self, model: Tensors, round_: int, clean: Vectors | None = None) -> Vectors:
        """Return the update that each hostile site sends in this round, as one row each.

        `clean` holds every site's honest update, and saves training them again.
        """
        if self._latest is None or self._latest[0] != round_:
            self._latest = round_, self._attack_round(model, round_, clean)
        return self._latest[1]

    def _attack_round(self, model: Tensors, round_: int, clean: Vectors | None) -> Vectors:
        config, buffers = self._config, self.trainer.buffers
        spared = buffers if self._attack.func in _ON_PARAMETERS else ()
        origin = self.trainer.origin(model)
        seen = {name: tensor for name, tensor in origin.items() if name not in spared}
        columns = np.repeat([name in seen for name in origin], [t.size for t in origin.values()])
        latest: dict[int, Vectors] = {}

        def train(site: int, poison: Poison | None = None) -> Vectors:
            return flat_update(origin, self.trainer.train(model, site, round_, poison)[0])

        honestly = cache(train) if clean is None else clean.__getitem__

        def update(site: int, poison: Poison | None) -> Vectors:
            latest[site] = train(site, poison) if poison else honestly(site)
            return latest[site][columns] if spared else latest[site]

        # No site has this number, so the stream is not that of anyone's batches.
        rng = np.random.default_rng([config.seed, config.sites, round_])
        honest = range(config.sites - config.attack.count)
        hostile = range(len(honest), config.sites)
        forged = self._forge(
            Coalition(round_, rng, places_in(seen), buffers, update, honest, hostile), seen
        )
        if not spared:
            return forged
        # A site's buffers are as its training left them, on poisoned data if it trained on that.
        # Those who run the rule send honest ones, since statistics are judged too.
        if config.attack.name in _RUN_THE_RULE:
            latest.clear()
        sent = np.array([latest[s] if s in latest else honestly(s) for s in hostile], np.float32)
        sent[:, columns] = forged
        return sent

    def _forge(self, sites: Coalition, model: Tensors) -> Vectors:
        """Return what the attack makes of the hostile sites' changes to the tensors in `model`."""
        if self._config.attack.name not in _RUN_THE_RULE:
            return self._checked_updates(sites, model)
        self.filter_copy.begin_round(model, sites.honest_updates())
        adaptive_sites = AdaptiveCoalition(**vars(sites), filter_copy=self.filter_copy)
        sent = self._checked_updates(adaptive_sites, model)
        self.filter_copy.end_round(sent)
        return sent

    def _checked_updates(self, sites: Coalition, model: Tensors) -> Vectors:
        shape = self._config.attack.count, sum(tensor.size for tensor in model.values())
        sent = np.asarray(self._attack(sites))
        if sent.dtype.kind not in "fiu" or sent.shape not in (shape, shape[1:]):
            raise UpdateError(
                f"attack.name: {self._config.attack.name} must return numbers of shape {shape} or "
                f"{shape[1:]}, and gave {sent.dtype} of shape {sent.shape}"
            )
        return np.broadcast_to(sent.astype(np.float32), shape)
