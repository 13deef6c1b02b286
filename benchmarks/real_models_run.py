"""One training run of the yardstick of real models."""

from dataclasses import dataclass

import numpy as np
from real_models_attacks import ATTACKS, Scene, flat

import secagg
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.trend import KEEP

ABSENT = "absent"  # in place of an attack: the run without the hostile site
_ROUNDING = 1e-3  # of the mean's length


@dataclass(frozen=True)
class Outcome:
    """Shares are in per cent. A site in quarantine counts as left out, and so does a void round."""

    score: float
    honest_out: float
    hostile_out: float
    reasons: list  # the first for each site that was left out


class ThroughProtocol:
    def __init__(self, problem):
        self._weights = problem.weights
        self._federation = secagg.InMemoryFederation(len(problem.weights))

    @property
    def memory(self):
        state = Ledger.last_state(self._federation._run._store)
        return state.reputation.memory if state else {}

    def aggregate(self, updates, scene):
        """Return the opened mean, or None, and the reason for each site that was left out."""
        try:
            result = self._federation.aggregate(updates, self._weights, model=scene.model)
        except secagg.RoundAborted as error:
            return None, dict.fromkeys(range(len(updates)), str(error))
        return result.mean, result.excluded


class Runner:
    """Runs one problem, and trains only once from a model that no attacker has had a hand in."""

    def __init__(self, problem):
        self.problem, self._trained, self._scores = problem, {}, {}

    @np.errstate(all="ignore")  # some attacks blow the model up
    def run(self, judge=None, attack=None, hostile=None, strength=1):
        """With no judge, the model takes the plain weighted mean."""
        problem, sites = self.problem, range(len(self.problem.weights))
        model, trend, scores, out, reasons = problem.initial, 0, [], [], {}
        history = ()  # who was left out in each round; None once plain FedAvg of others differs
        for round_ in range(problem.rounds):
            updates = _once(self._trained, history, self._train, model, round_)
            memory = judge.memory if judge else {}
            scene = Scene(problem, model, round_, hostile, updates, memory, trend, bool(judge))
            sent = list(updates)
            if attack in ATTACKS:
                sent[hostile] = ATTACKS[attack][1](scene, strength)
            if judge:
                mean, excluded = judge.aggregate(sent, scene)
            else:
                excluded = {hostile: ABSENT} if attack == ABSENT else {}
                mean = self._mean(sent, excluded)
            if history is not None:
                history = (*history, frozenset(excluded))
            if mean is None or (hostile not in excluded and (attack or judge)):
                history = None
            elif judge and history:
                # Rounding aside, this is a round of a run without the attacker, so share its work.
                opened, mean = mean, self._mean(sent, excluded)
                _require_close(opened, mean, problem.parameters)
            if mean is not None:
                model = {name: np.asarray(model[name] + mean[name]) for name in model}
                trend = KEEP * trend + (1 - KEEP) * flat({n: mean[n] for n in problem.parameters})
            out.append([site in excluded for site in sites])
            reasons = {s: f"{s} in {round_ + 1}: {why}" for s, why in excluded.items()} | reasons
            if round_ >= problem.rounds - problem.rounds // 4:
                scores.append(_once(self._scores, history, problem.score, model))
        shares = 100 * np.mean(out, axis=0)
        honest = [share for site, share in enumerate(shares) if site != hostile]
        hostile_out = 0.0 if hostile is None else float(shares[hostile])
        score = float(np.mean(scores))
        return Outcome(score, float(np.mean(honest)), hostile_out, sorted(reasons.values()))

    def _train(self, model, round_):
        return [self.problem.train(model, s, round_) for s in range(len(self.problem.weights))]

    def _mean(self, updates, excluded):
        weights = {s: w for s, w in enumerate(self.problem.weights) if s not in excluded}
        shares = {site: weight / sum(weights.values()) for site, weight in weights.items()}
        return {
            name: np.asarray(sum(w * updates[s][name] for s, w in shares.items()), values.dtype)
            for name, values in self.problem.initial.items()
        }


def _once(known, key, compute, *arguments):
    if key is None:
        return compute(*arguments)
    if key not in known:
        known[key] = compute(*arguments)
    return known[key]


def _require_close(opened, plain, parameters):
    statistics = [name for name in plain if ".running_" in name]
    for names in filter(None, (parameters, statistics)):
        error = sum(np.square(opened[name] - plain[name]).sum() for name in names)
        if error > _ROUNDING**2 * sum(np.square(plain[name]).sum() for name in names):
            raise SystemExit("the opened mean is not the plain mean of the accepted updates")
