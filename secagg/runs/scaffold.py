"""SCAFFOLD at the coordinator (Karimireddy et al., 2020, with its option II).

A site's control variate changes by (x − y) / Kη − c. With the same K steps at every site, the mean
of that follows from the mean update. So sites send no second vector: there is none to poison, and
no second sum that could single a site out.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid

from secagg.config.schema import Config, Strategy
from secagg.crypto.hashing import DIGEST_BYTES
from secagg.protocol.plan import Plan
from secagg.runs.strategies import ServerStep, below
from secagg.tensors.layout import Array, Tensors
from secagg.training.control_variates import COUNTED, NEVER
from secagg.transports.flower import records

_CONTROL, _WEIGHTS, _COUNTED = "control/", "scaffold/weights", "scaffold/counted"


class ScaffoldStep(ServerStep):
    """The step of FedAvg, and with it the weighted mean of all sites' control variates."""

    def __init__(
        self, config: Config, plan: Plan, model: Tensors, buffers: Collection[str]
    ) -> None:
        step = Strategy(name="FedAvgM", options={"server_momentum": 0, **config.strategy.options})
        super().__init__(step, plan, buffers)
        self._config, self._sites = config, list(plan.sites)
        self._control = {name: np.zeros_like(model[name]) for name in model if name not in buffers}
        self._weights = np.zeros(len(self._sites))  # as each site last counted, if it has
        self._counted = [NEVER] * len(self._sites)  # the request that it then answered

    @property
    def state(self) -> dict[str, Array]:
        return {
            **{_CONTROL + name: each for name, each in self._control.items()},
            _WEIGHTS: self._weights,
            _COUNTED: np.frombuffer(b"".join(self._counted), np.uint8).reshape(-1, DIGEST_BYTES),
        }

    def restore(self, state: Tensors) -> None:
        self._control, self._weights = below(_CONTROL, state), state[_WEIGHTS]
        self._counted = [row.tobytes() for row in state[_COUNTED]]

    def request(self, number: int, model: Tensors, config: ConfigRecord, grid: Grid) -> Message:
        config[COUNTED] = list(self._counted)
        request = super().request(number, model, config, grid)
        request.content[records.CONTROL] = records.array_record(self._control)
        return request

    def next_model(
        self,
        number: int,
        model: Tensors,
        mean: Tensors,
        request: Message,
        weights: Mapping[str, float],
    ) -> Tensors:
        before, answered = self._total_weight(), records.request_digest(request)
        self._weights = self._weights.copy()
        for site, weight in weights.items():
            place = self._sites.index(site)
            self._weights[place], self._counted[place] = weight, answered
        total, reach = (
            self._total_weight(),
            self._config.training.reach(number, self._config.rounds),
        )
        share = math.fsum(weights.values()) / total
        self._control = {
            name: np.asarray(
                old * (before / total) + share * ((model[name] - mean[name]) / reach - old),
                old.dtype,
            )
            for name, old in self._control.items()
        }
        return super().next_model(number, model, mean, request, weights)

    def _total_weight(self) -> float:
        """A site that has not counted yet has its declared weight, or else the others' mean."""
        known = self._weights[self._weights > 0]
        usual = float(known.mean()) if len(known) else 0.0
        planned = (site.weight or usual for site in self._plan.sites.values())
        return math.fsum(own or other for own, other in zip(self._weights, planned, strict=True))
