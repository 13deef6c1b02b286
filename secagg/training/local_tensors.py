"""The tensors that never leave a site, kept in files beside the models that it receives."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from secagg.config.schema import Config
from secagg.errors import ConfigError, SiteFault
from secagg.protocol.site.machine import latest_progress
from secagg.storage.audit_files import model_folder
from secagg.storage.disk import write_private
from secagg.storage.model_file import LOCAL, model_bytes, read_model
from secagg.storage.party_folder import open_party, site_folder
from secagg.tensors.layout import Tensors

_EARLIER = f".earlier-{LOCAL}"  # as they were before the latest round


@dataclass(frozen=True)
class LocalTensors:
    """These are one site's local tensors in one run, which begin as `initial`.

    A round that is asked for again, as after a crash, starts from where it first did.
    """

    folder: Path
    initial: Tensors

    @classmethod
    def of_site(
        cls, config: Config, federation: Path, site: int, initial: Tensors
    ) -> "LocalTensors":
        """Return those of the run in which the site has most lately begun a round."""
        if config.baseline or not initial:  # a baseline's sites have no folders
            return cls(federation / f"local-{site}", initial)
        folder = site_folder(federation, site)
        if (progress := latest_progress(open_party(folder)[1])) is None:
            raise SiteFault("it has no record of this run")
        return cls(model_folder(folder, progress.run), initial)

    def latest(self) -> Tensors:
        """Return them as the site's latest training left them."""
        return self._read(LOCAL)[0]

    def before(self, round_: int) -> Tensors:
        """Return those that training starts from in this round."""
        tensors, done = self._read(LOCAL)
        return tensors if done < round_ else self._read(_EARLIER)[0]

    def keep(self, round_: int, before: Tensors, after: Tensors) -> None:
        """Store what a round made of them, unless that would spoil every later round."""
        if not self.initial:
            return
        if any((np.isfinite(before[name]) & ~np.isfinite(after[name])).any() for name in before):
            after = before
        write_private(self.folder / _EARLIER, model_bytes(before, {"round": round_ - 1}))
        write_private(self.folder / LOCAL, model_bytes(after, {"round": round_}))

    def _read(self, name: str) -> tuple[Tensors, int]:
        if not (self.initial and (path := self.folder / name).exists()):
            return self.initial, 0
        tensors, card = read_model(path)
        if tensors.keys() != self.initial.keys() or not isinstance(card.get("round"), int):
            raise ConfigError(f"{path} does not hold this task's local tensors")
        return tensors, card["round"]
