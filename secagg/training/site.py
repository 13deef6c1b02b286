"""A site's side of training: it checks what the coordinator asks, and then calls its trainer."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from secagg.config.schema import SCAFFOLD, Config
from secagg.crypto.hashing import digest
from secagg.data.census import VARIANCES, Statistics
from secagg.errors import Declined, PeerError
from secagg.protocol.plan import COORDINATOR, WEIGHT_KEY
from secagg.storage.party_folder import is_experiment, open_party, site_folder
from secagg.tensors.layout import Tensors
from secagg.training import riding_scores
from secagg.training.catalogue import load_trainer
from secagg.training.control_variates import COUNTED, Control, train_with_control
from secagg.training.local_tensors import LocalTensors
from secagg.training.scores import SCORES
from secagg.training.site_notes import tell_site
from secagg.training.trainer import Trainer

Settings = Mapping[str, object]  # what the coordinator sends beside the model

_MOST_MEANS = 3  # a second run may have other sites, and so other means


@dataclass(frozen=True)
class SiteTraining:
    """This answers the two requests that a site's ClientApp gets: to train, and to tally."""

    config: Config
    federation: Path
    lends: bool = False  # if set, what `train` returns lasts only until the next request

    def train(
        self, site: int, model: Tensors, settings: Settings, control: Control | None = None
    ) -> tuple[Tensors, dict[str, float | list[float]]]:
        """Return the site's new model, and metrics that include its weight."""
        trainer, round_ = self._trainer_for(model, settings), int(str(settings["server-round"]))
        trainer.seed, trainer.lends = self._seed(site), self.lends
        local = LocalTensors.of_site(self.config, self.federation, site, trainer.initial_local)
        before = local.before(round_)
        sums: Tensors = {}
        if self.config.evaluation.with_training and riding_scores.ASKED in settings:
            with suppress(Declined):  # in which case nobody's are summed
                sums = trainer.tally(SCORES, {**model, **before}, site)
        if self.config.strategy.name != SCAFFOLD:
            trained, metrics = trainer.train({**model, **before}, site, round_)
        elif control is None:
            raise PeerError(COORDINATOR, "sent no control variate, and the plan has SCAFFOLD")
        else:
            trained, metrics = train_with_control(
                site_folder(self.federation, site),
                {name: model[name] for name in trainer.parameters},
                control,
                settings.get(COUNTED),
                self.config.training.reach(round_, self.config.rounds),
                partial(trainer.train_corrected, {**model, **before}, site, round_),
            )
        local.keep(round_, before, {name: trained[name] for name in before})
        shared = {name: values for name, values in trained.items() if name not in before}
        if round_ == 1 and not self.config.baseline:
            tell_site(site_folder(self.federation, site), trainer, site)
        return shared, {
            WEIGHT_KEY: trainer.weight(site),
            **metrics,
            **riding_scores.as_metrics(sums),
        }

    def tally(self, site: int, model: Tensors, settings: Settings) -> Tensors:
        """Return the site's part of the secure sum of statistics or scores that is asked for."""
        trainer, what = self._trainer_for(model, settings), str(settings["tally"])
        if what == VARIANCES:
            limit_probing(site_folder(self.federation, site), trainer.statistics)
        local = LocalTensors.of_site(self.config, self.federation, site, trainer.initial_local)
        return trainer.tally(what, {**model, **local.latest()}, site)

    def _seed(self, site: int) -> int:
        """Return a fresh, secret seed, unless this is an experiment."""
        if self.config.baseline:
            return self.config.seed
        folder = site_folder(self.federation, site)
        if is_experiment(self.federation, open_party(folder)[0]):
            return self.config.seed
        return secrets.randbits(128)

    def _trainer_for(self, model: Tensors, settings: Settings) -> Trainer:
        trainer = cached_trainer(self.config.model_dump_json(), self.federation)
        trainer.accept(model, Statistics.model_validate_json(str(settings["statistics"])))
        return trainer


@lru_cache(maxsize=1)
def cached_trainer(config_json: str, federation: Path) -> Trainer:
    """Return this process's trainer for one run.

    An engine hands a worker the app anew with every message, and data takes seconds to load.
    """
    return load_trainer(Config.model_validate_json(config_json))


def limit_probing(folder: Path, given: Statistics) -> None:
    """Decline to sum variances about more than a few different means in one plan.

    A site announces how far its values lie from the given means, which could reveal its own.
    """
    party, store = open_party(folder)
    key, means = f"census/{party.plan.federation}", digest("means", repr(given.mean))
    seen = bytes(store.get(key) or b"")
    if means not in seen:
        if len(seen) >= _MOST_MEANS * len(means):
            raise Declined(f"it has summed variances about {_MOST_MEANS} other means in this plan")
        store.put(key, seen + means)
