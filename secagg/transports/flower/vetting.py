"""Which strategies give the right answer when every reply holds the same mean."""

import logging

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from secagg.errors import ConfigError

_NEED_ONLY_THE_MEAN = (
    flower.FedAvg,
    flower.FedProx,
    flower.FedAvgM,
    flower.FedAdam,
    flower.FedYogi,
    flower.FedAdagrad,
    flower.DifferentialPrivacyClientSideFixedClipping,
)
_USE_THE_FILTER = 'use FedAvg, and reject poisoned updates with provision(..., filter="auto")'
_CLIP_ON_SITES = "use DifferentialPrivacyClientSideFixedClipping, with fixedclipping_mod on sites"
_NEED_EACH_UPDATE = {
    flower.FedMedian: _USE_THE_FILTER,
    flower.FedTrimmedAvg: _USE_THE_FILTER,
    flower.Krum: _USE_THE_FILTER,
    flower.MultiKrum: _USE_THE_FILTER,
    flower.Bulyan: _USE_THE_FILTER,
    flower.DifferentialPrivacyServerSideFixedClipping: _CLIP_ON_SITES,
    flower.DifferentialPrivacyServerSideAdaptiveClipping: _CLIP_ON_SITES,
    flower.DifferentialPrivacyClientSideAdaptiveClipping: _CLIP_ON_SITES,
    flower.QFedAvg: "use FedAvg or FedProx",
    flower.FedXgbBagging: "trees cannot be summed, so use FedAvg with a model that can",
    flower.FedXgbCyclic: "trees cannot be summed, so use FedAvg with a model that can",
}
_SEE_THE_REPLIES = ("start", "aggregate_train", "_check_and_log_replies")

_log = logging.getLogger("flwr.secagg")


def layers(strategy: flower.Strategy) -> list[flower.Strategy]:
    """A strategy and those that it wraps, outermost first."""
    inner = getattr(strategy, "strategy", None)
    return [strategy, *(layers(inner) if isinstance(inner, flower.Strategy) else [])]


def require_mean_only(strategy: flower.Strategy, *, vouched: bool) -> None:
    if not isinstance(strategy, flower.Strategy):
        raise ConfigError(
            "SecureStrategy takes an instance of a strategy from flwr.serverapp.strategy, "
            f"such as FedAvg(), not {type(strategy).__module__}.{type(strategy).__name__}"
        )
    for layer in layers(strategy):
        name = type(layer).__name__
        for kind, advice in _NEED_EACH_UPDATE.items():
            if isinstance(layer, kind):
                raise ConfigError(f"{name} needs individual updates, which are hidden: {advice}")
        if not vouched and not any(_behaves_as(layer, kind) for kind in _NEED_ONLY_THE_MEAN):
            raise ConfigError(
                f"{name} aggregates in a way of its own, and each reply will hold the same mean: "
                "if it needs only that mean, pass mean_only=True"
            )
        custom = getattr(layer, "train_metrics_aggr_fn", aggregate_metricrecords)
        if not vouched and custom is not aggregate_metricrecords:
            _log.warning(
                "secagg: train_metrics_aggr_fn will see each metric's mean, for every site"
            )


def _behaves_as(strategy: flower.Strategy, kind: type[flower.Strategy]) -> bool:
    return isinstance(strategy, kind) and all(
        method not in vars(strategy)
        and getattr(type(strategy), method, None) is getattr(kind, method, None)
        for method in _SEE_THE_REPLIES
    )
