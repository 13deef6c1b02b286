"""Which of Flower's strategies can work on a mean alone, and the limits on their own step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from flwr.server import strategy as older
from flwr.serverapp import strategy as flower

from secagg.errors import ConfigError, logger
from secagg.protocol.plan import Plan

Amend = Callable[[Any], None]  # changes a new model in place

_MEAN_OF_METRICS = flower.FedAvg().train_metrics_aggr_fn
_TAKE_A_STEP = ("FedAvgM", "FedAdam", "FedYogi", "FedAdagrad")
_NEED_ONLY_THE_MEAN = (
    "FedAvg",
    "FaultTolerantFedAvg",
    "FedProx",
    *_TAKE_A_STEP,
    "DifferentialPrivacyClientSideFixedClipping",
)
_USE_THE_FILTER = 'use FedAvg, and reject poisoned updates with provision(..., filter="auto")'
_CLIP_ON_SITES = "use DifferentialPrivacyClientSideFixedClipping, with fixedclipping_mod on sites"
_NO_TREES = "trees cannot be summed, so use FedAvg with a model that can"
_NEED_EACH_UPDATE = {
    **dict.fromkeys(("FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan"), _USE_THE_FILTER),
    "DifferentialPrivacyServerSideFixedClipping": _CLIP_ON_SITES,
    "DifferentialPrivacyServerSideAdaptiveClipping": _CLIP_ON_SITES,
    "DifferentialPrivacyClientSideAdaptiveClipping": _CLIP_ON_SITES,
    "DPFedAvgFixed": _CLIP_ON_SITES,
    "QFedAvg": "use FedAvg or FedProx",
    **dict.fromkeys(("FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg"), _NO_TREES),
}


@dataclass(frozen=True)
class Strategies:
    """The strategies of one of Flower's two APIs, which mostly have the same names."""

    module: ModuleType
    secured_by: str
    aggregate: str  # the method that makes the next model
    also_see_replies: tuple[str, ...]
    metrics_function: str

    def layers(self, strategy: Any) -> list[Any]:
        """Return a strategy and those that it wraps, outermost first."""
        inner = getattr(strategy, "strategy", None)
        return [strategy, *(self.layers(inner) if isinstance(inner, self.module.Strategy) else [])]

    def require_mean_only(self, strategy: object, *, vouched: bool) -> None:
        if not isinstance(strategy, self.module.Strategy):
            raise ConfigError(
                f"{self.secured_by} takes an instance of a strategy from {self.module.__name__}, "
                f"such as FedAvg(), not {type(strategy).__module__}.{type(strategy).__name__}"
            )
        for layer in self.layers(strategy):
            name = type(layer).__name__
            for kind, advice in _NEED_EACH_UPDATE.items():
                if isinstance(layer, getattr(self.module, kind, ())):
                    raise ConfigError(
                        f"{name} needs individual updates, which are hidden: {advice}"
                    )
            if vouched:
                continue
            if not self.aggregates_as_flower(layer):
                raise ConfigError(
                    f"{name} aggregates in a way of its own, and each reply will hold the same "
                    "mean: if it needs only that mean, pass mean_only=True"
                )
            if self._has_own_metrics(layer):
                logger.warning(
                    "secagg: %s will see each metric's mean, for every site", self.metrics_function
                )

    def aggregates_as_flower(self, strategy: object) -> bool:
        """Return whether it makes the next model just as one of Flower's, from the mean alone."""
        return self._behaves_as(strategy, _NEED_ONLY_THE_MEAN)

    def only_reads_replies(self, strategy: object) -> bool:
        """Return whether they reach no code but Flower's, which changes none of their arrays."""
        layers = self.layers(strategy)
        return all(self.aggregates_as_flower(x) and not self._has_own_metrics(x) for x in layers)

    @contextmanager
    def restrained(
        self, strategy: Any, plan: Plan, restore_means: Amend, hold_valid: Amend
    ) -> Iterator[None]:
        """Keep a strategy's own step from undoing what the protocol promises of the mean."""
        innermost = self.layers(strategy)[-1]
        with ExitStack() as stack:
            # A wrapper or a subclass may add noise for privacy, which the bare mean would take out.
            if plan.format > 1 and self._behaves_as(innermost, _TAKE_A_STEP):
                stack.enter_context(self._after_aggregating(innermost, restore_means))
            if plan.restrained:
                stack.enter_context(self._after_aggregating(strategy, hold_valid))
            yield

    def _after_aggregating(self, strategy: Any, amend: Amend) -> AbstractContextManager[None]:
        """Have `amend` change each new model in place, since FedAvgM keeps that very record."""
        aggregate = getattr(strategy, self.aggregate)

        def amended(*args: Any, **kwargs: Any) -> Any:
            model, metrics = aggregate(*args, **kwargs)
            if model is not None:
                amend(model)
            return model, metrics

        return overriding(strategy, self.aggregate, amended)

    def _has_own_metrics(self, strategy: object) -> bool:
        return getattr(strategy, self.metrics_function, None) not in (None, _MEAN_OF_METRICS)

    def _behaves_as(self, strategy: object, names: tuple[str, ...]) -> bool:
        return any(
            isinstance(strategy, kind)
            and all(
                method not in vars(strategy)
                and getattr(type(strategy), method, None) is getattr(kind, method, None)
                for method in (self.aggregate, *self.also_see_replies)
            )
            for kind in (getattr(self.module, name, ()) for name in names)
        )


MESSAGE_API = Strategies(
    flower,
    "SecureStrategy",
    "aggregate_train",
    ("start", "_check_and_log_replies"),
    "train_metrics_aggr_fn",
)
LEGACY_API = Strategies(older, "SecureWorkflow", "aggregate_fit", (), "fit_metrics_aggregation_fn")


def averaging_once(strategy: Any) -> AbstractContextManager[None]:
    """Have one of Flower's own strategies count the replies as ever, and then average only one.

    All hold the same mean, so the others would add nothing but work and rounding.
    """
    check = strategy._check_and_log_replies

    def first_only(replies: Any, is_train: bool, *args: Any, **kwargs: Any) -> Any:
        valid, failed = check(replies, is_train, *args, **kwargs)
        return valid[:1] if is_train else valid, failed

    return overriding(strategy, "_check_and_log_replies", first_only)


@contextmanager
def overriding(strategy: object, method: str, function: Callable[..., Any]) -> Iterator[None]:
    restore = override(strategy, method, function)
    try:
        yield
    finally:
        restore()


def override(strategy: object, method: str, function: Callable[..., Any]) -> Callable[[], None]:
    """Replace a method of this one strategy, and return the function that puts it back."""
    own = vars(strategy)
    earlier = {name: own[name] for name in own.keys() & {method}}
    own[method] = function

    def restore() -> None:
        own.pop(method, None)
        own.update(earlier)

    return restore
