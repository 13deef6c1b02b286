"""The defaults that a run takes when it begins, and keeps whatever a later release would choose."""

from secagg.config.schema import Aggregation, Config
from secagg.errors import logger
from secagg.protocol.plan import SITES

_LATE_DEFAULTS = (("data", "indicators"), ("training", "stride"))


def to_run(config: Config, first: Config | None = None) -> Config:
    """Return it with the default judge filled in, or with that of `first`, which it resumes."""
    if first is None:
        blind = not config.baseline and config.plan().judge == SITES
        return _judged(config, config.aggregation.referee, SITES) if blind else config
    return _judged_as(with_defaults_of(config, first), first.aggregation)


def with_defaults_of(config: Config, first: Config) -> Config:
    """Return it without the defaults that came after `first`, an earlier form of itself."""
    for name, key in _LATE_DEFAULTS:
        table = getattr(config, name)
        if getattr(table, key) and getattr(getattr(first, name), key) is None:
            logger.warning("secagg: it began without %s.%s, and goes on so", name, key)
            config = config.model_copy(update={name: table.model_copy(update={key: None})})
    return config


def _judged_as(config: Config, began: Aggregation) -> Config:
    own = config.aggregation
    if own.referee not in (None, began.referee) or (own.judge and began.judge):
        return config  # it is compared with the first as it stands
    if own.judge not in (None, began.judged_by):
        logger.warning("secagg: this run keeps its judge, the %s", began.judged_by)
    return _judged(config, began.referee, began.judge)


def _judged(config: Config, referee: bool | None, judge: str | None) -> Config:
    aggregation = config.aggregation.model_copy(update={"referee": referee, "judge": judge})
    return config.model_copy(update={"aggregation": aggregation})
