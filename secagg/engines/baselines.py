"""Runs with no protection, to compare with: every update, or all the data, is in the clear."""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from secagg.config.schema import Config
from secagg.engines.local_grid import LocalGrid
from secagg.errors import Declined
from secagg.protocol.reasons import Cause
from secagg.runs.lifecycle import Report, logging_to
from secagg.runs.results import LINKS, RoundReport, finite, keep_site_model, write_provenance
from secagg.runs.stopping import is_over, keep_if_best
from secagg.runs.strategies import cast
from secagg.storage.disk import append
from secagg.storage.model_file import LOCAL, model_bytes, sha256, write_model
from secagg.tensors.layout import Array, Tensors
from secagg.training import scores
from secagg.training.catalogue import load_trainer
from secagg.training.local_tensors import LocalTensors
from secagg.training.scores import CalibrationPoint
from secagg.training.trainer import SummingTrainer
from secagg.transports.flower.records import array_record, sole_tensors
from secagg.transports.links import LinkReport, Trip
from secagg_clients.app import build as build_client


def run(config: Config, scratch: Path, out: Path, report: Report) -> None:
    with logging_to(out):
        baseline, length = _Baseline(config, scratch), 0
        write_provenance(out, config)
        rounds: list[RoundReport] = []
        while not is_over(config, rounds):
            number, started = len(rounds) + 1, time.monotonic()
            done, trips = baseline.round(number)
            rounds.append(done)
            if config.baseline != "alone":
                file = model_bytes(baseline.models[0], baseline.trainer.card())
                write_model(out, file)
                keep_if_best(config, rounds, out, file)
                done.model_sha256 = sha256(file)
            links = LinkReport(
                round=number, seconds=time.monotonic() - started, trips=trips, flags={}
            )
            length = append(out / LINKS, f"{links.model_dump_json()}\n".encode(), length)
            report(done)
        for site, name in enumerate(config.plan().sites):
            if (kept := baseline.local_tensors(site).folder / LOCAL).exists():
                keep_site_model(out, name, kept)


class _Baseline:
    def __init__(self, config: Config, scratch: Path) -> None:
        self._config, self._scratch = config, scratch
        self.trainer = trainer = load_trainer(config)
        trainer.rehearse_all()
        self._names = list(config.plan().sites)
        self._honest = range(config.sites - config.attack.count)
        self._grid = LocalGrid(build_client(config, scratch), config.sites)
        local = trainer.initial_local if config.baseline in ("pooled", "alone") else {}
        first: Tensors = {**trainer.initial_model(), **local}
        self.models = [first] * (len(self._honest) if config.baseline == "alone" else 1)
        if census := trainer.census:
            while what := census.next_pass(trainer.statistics):
                trainer.statistics = census.after(
                    what, self._total(what, self.models[0]), trainer.statistics
                )

    def round(self, number: int) -> tuple[RoundReport, list[Trip]]:
        trainer = self.trainer
        excluded: dict[str, str] = {}
        trips: list[Trip] = []
        # Neither of these two has a place for an attacker, so only the honest sites' data counts.
        accepted = self._names[: len(self._honest)]
        if self._config.baseline == "pooled":
            self.models = [trainer.train_pooled(self.models[0], self._honest, number)]
        elif self._config.baseline == "alone":
            self.models = [self._alone(each, site, number) for site, each in enumerate(self.models)]
        else:
            excluded, trips = self._federate(number)
            accepted = [name for name in self._names if name not in excluded]
        found, calibrations = zip(*map(self._scores, self.models), strict=True)
        report = RoundReport(
            round=number,
            status="completed",
            accepted=accepted,
            excluded=excluded,
            causes=dict.fromkeys(excluded, Cause.REJECTED),
            metrics=finite({name: fmean(each[name] for each in found) for name in found[0]}),
            calibration=calibrations[0] if len(found) == 1 else [],
            warnings=list(trainer.warnings) if number == 1 else [],
            model_sha256=None,
        )
        return report, trips

    def local_tensors(self, site: int) -> LocalTensors:
        return LocalTensors.of_site(self._config, self._scratch, site, self.trainer.initial_local)

    def _alone(self, model: Tensors, site: int, number: int) -> Tensors:
        if isinstance(self.trainer, SummingTrainer):
            return self.trainer.train_pooled(model, [site], number)
        return self.trainer.train(model, site, number)[0]

    def _federate(self, number: int) -> tuple[dict[str, str], list[Trip]]:
        (model,), replies, trips = self.models, {}, []
        settings = ConfigRecord(
            {"server-round": number, "statistics": self.trainer.statistics.model_dump_json()}
        )
        content = RecordDict({"arrays": array_record(model), "config": settings})
        size = sum(values.nbytes for values in model.values())
        for name, node in zip(self._names, self._grid.get_node_ids(), strict=True):
            started = time.monotonic()
            (replies[name],) = self._grid.send_and_receive([Message(content, node, "train")])
            seconds = time.monotonic() - started
            trips.append(
                Trip(site=name, step="train", seconds=seconds, request_bytes=size, reply_bytes=size)
            )
        self._drop_constants(model, replies.values())
        with np.errstate(all="ignore"):  # an attack may mean to overflow
            excluded = self._left_out_by_krum(replies) if self._config.baseline == "krum" else {}
            kept = [reply for name, reply in replies.items() if name not in excluded]
            arrays = self._strategy().aggregate_train(number, kept)[0]
            mean = sole_tensors(RecordDict({"arrays": arrays})) if arrays else model
            self.models = [{name: cast(mean.get(name, old), old) for name, old in model.items()}]
        return excluded, trips

    def _drop_constants(self, model: Tensors, replies: Collection[Message]) -> None:
        """Take the buffers that no site changed out of the replies.

        A mean would round them, and infinity in one would make all of Krum's distances NaN.
        """
        records = [reply.content.array_records["arrays"] for reply in replies]
        for name in model.keys() & self.trainer.buffers:
            if all(np.array_equal(record[name].numpy(), model[name]) for record in records):
                for record in records:
                    del record[name]

    def _strategy(self) -> flower.FedAvg:
        config = self._config
        if config.baseline == "trimmed-mean":  # as many from each end as there are attackers
            return flower.FedTrimmedAvg(beta=(max(config.attack.count, 1) + 0.01) / config.sites)
        return flower.FedMedian() if config.baseline == "median" else flower.FedAvg()

    def _left_out_by_krum(self, replies: dict[str, Message]) -> dict[str, str]:
        chosen: list[RecordDict] = []

        def note(contents: list[RecordDict], _: str) -> MetricRecord:  # Krum tells nobody else
            chosen.extend(contents)
            return MetricRecord()

        krum = flower.Krum(
            num_malicious_nodes=self._config.attack.count, train_metrics_aggr_fn=note
        )
        krum.aggregate_train(0, replies.values())
        return {
            name: "not the one that Krum chose"
            for name, each in replies.items()
            if each.content is not chosen[0]
        }

    def _scores(self, model: Tensors) -> tuple[dict[str, float], list[CalibrationPoint]]:
        if self._config.has_test_set:
            return self.trainer.evaluate(model), []
        total = self._total(scores.SCORES, model)
        return self.trainer.finish_scores(total) if total else {}, scores.calibration(total)

    def _total(self, what: str, model: Tensors) -> Tensors:
        total: dict[str, Array] = {}
        for site in range(self._config.sites):
            local = self.local_tensors(site).latest()
            with suppress(Declined):  # it holds out no example
                part = self.trainer.tally(what, {**local, **model}, site)
                total = {name: total.get(name, 0) + values for name, values in part.items()}
        return total
