"""One training run of the poisoning benchmark, and the three ways to aggregate its rounds."""

import secrets
from dataclasses import dataclass

import numpy as np

import secagg
from secagg.attacks.adaptive import announced_sizes
from secagg.attacks.adversary import Adversary
from secagg.attacks.coalition import apply_update, flat_update, places_in
from secagg.filters.catalogue import load_rule
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.penalties import Penalties
from secagg.protocol.coordinator.trend import KEEP
from secagg.tensors import sketch
from secagg.tensors.fixed_point import encode, fit_scale

SCORED_ROUNDS = 5


@dataclass(frozen=True)
class Score:
    """All in per cent. A site that is in quarantine counts as left out."""

    accuracy: float
    backdoor: float | None
    honest_out: float
    hostile_out: float


class ThroughProtocol:
    def __init__(self, config, weights):
        self._federation = secagg.InMemoryFederation(
            config.sites, filter=config.filter.model_dump()
        )
        self._weights = weights

    @property
    def memory(self):
        state = Ledger.last_state(self._federation._run._store)
        return state.reputation.memory if state else {}

    def aggregate(self, updates, model):
        zero = {name: np.zeros_like(tensor) for name, tensor in model.items()}
        try:  # by tensor, since the rule judges each
            named = [apply_update(zero, each) for each in updates]
            result = self._federation.aggregate(named, self._weights, model=model)
        except secagg.RoundAborted:
            return np.zeros_like(updates[0]), []
        return flat_update(zero, result.mean), result.accepted


class PlainMean:
    """Of the first `sites` sites, less any that sent NaN, which the protocol refuses too."""

    def __init__(self, sites, weights):
        self._sites, self._weights, self.memory = sites, weights, {}

    def aggregate(self, updates, model):
        accepted = [site for site in range(self._sites) if np.isfinite(updates[site]).all()]
        return _mean(updates, self._weights, accepted), accepted


class OnSketches:
    """The product's sketch, rule and quarantine, with no masks or signatures."""

    def __init__(self, config, weights):
        self._rule = load_rule(config.filter.rule, config.filter.options)
        self._terms = config.filter.quarantine
        self._weights = np.array(weights, float)
        self._standings = [Penalties()] * config.sites
        self.memory, self._trend, self._round = {}, 0, 0

    def aggregate(self, updates, model):
        self._round += 1
        sites = [
            site
            for site, standing in enumerate(self._standings)
            if not standing.is_out(self._round) and np.isfinite(updates[site]).all()
        ]
        ruling = self._rule(self._observe(updates, sites, model)) if sites else secagg.Ruling()
        accepted = [site for site in sites if f"site-{site}" not in ruling.rejected]
        if len(accepted) < 3:  # the round would be void
            return np.zeros_like(updates[0]), []
        for site in set(sites) - set(accepted):
            self._standings[site] = self._standings[site].struck(self._terms, self._round, "")
        mean = _mean(updates, self._weights, accepted)
        self.memory, self._trend = ruling.memory, KEEP * self._trend + (1 - KEEP) * mean
        return mean, accepted

    def _observe(self, updates, sites, model):
        seed, weights = secrets.token_bytes(32), self._weights[sites]
        vectors = [*updates[sites], self._trend + np.zeros_like(updates[0])]
        return secagg.Observation(
            sites=tuple(f"site-{site}" for site in sites),
            weights=weights,
            allowances=np.maximum(1, weights / np.median(weights)),
            gram=sketch.inner_products(np.array([_sketched(seed, each) for each in vectors])),
            dimension=updates.shape[1],
            memory=self.memory,
            tensors=announced_sizes(updates[sites], places_in(model)),
        )


@np.errstate(all="ignore")  # some attacks blow the model up
def train(config, trainer, weights, aggregator):
    hostile = config.attack.count
    honest = config.sites - hostile
    adversary = Adversary(config, trainer, weights)
    model, left_out, scores = trainer.initial_model(), [], []
    for round_ in range(1, config.rounds + 1):
        trained = (trainer.train(model, site, round_)[0] for site in range(config.sites))
        updates = np.array([flat_update(model, each) for each in trained])
        if hostile:
            # The worst case: attackers that run the rule know even what the judge remembers.
            adversary.filter_copy.memory = aggregator.memory
            updates[honest:] = adversary.updates(model, round_, updates)
        mean, accepted = aggregator.aggregate(updates, model)
        model = apply_update(model, mean)
        left_out.append([site not in accepted for site in range(config.sites)])
        if round_ > config.rounds - SCORED_ROUNDS:
            scores.append(trainer.evaluate(model))
    backdoor = [each["backdoor_success"] for each in scores if "backdoor_success" in each]
    left_out = np.array(left_out)
    return Score(
        accuracy=100 * float(np.mean([each["accuracy"] for each in scores])),
        backdoor=100 * float(np.mean(backdoor)) if backdoor else None,
        honest_out=100 * float(left_out[:, :honest].mean()),
        hostile_out=100 * float(left_out[:, honest:].mean()) if hostile else 0.0,
    )


def _mean(updates, weights, accepted):
    if not accepted:
        return np.zeros_like(updates[0])
    shares = np.asarray(weights, np.float32)[accepted]
    return shares / shares.sum() @ updates[accepted]


def _sketched(seed, vector):
    scale = fit_scale(float(np.abs(vector).max()), 2.0**20)
    return sketch.sketch(seed, encode([(vector, scale)])) / scale
