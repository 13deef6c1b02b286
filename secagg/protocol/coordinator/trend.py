"""The trend: a running average of the parameters' mean change, which a rule sees as a sketch."""

import math
from functools import partial

import numpy as np

from secagg.crypto.hashing import digest
from secagg.crypto.masks import Words
from secagg.protocol.coordinator.ledger import TREND, Ledger
from secagg.tensors import sketch
from secagg.tensors.change import peak
from secagg.tensors.fixed_point import encode, fit_scale
from secagg.tensors.layout import Array, raw
from secagg.tensors.pages import read_once
from secagg.tensors.parallel import Ahead

KEEP = 0.8
_ROOM = 2.0**20  # for its largest value: ample precision, and small enough for the fast sketch


def trend_sketch(ledger: Ledger) -> tuple[float, ...]:
    """Return the sketches of the trend in each record, one after the other."""
    of_records = scaled_trends(ledger).take()[: len(ledger.terms.layout.records)]
    return tuple(np.concatenate([values / scale for values, scale in of_records]).tolist())


def scaled_trends(ledger: Ledger) -> Ahead[list[tuple[sketch.Sketch, float]]]:
    """For each group, the sketch of its trend times a scale, and that scale."""
    return ledger.ahead(ledger.sketch_seed, partial(_scaled_trends, ledger))


def _scaled_trends(ledger: Ledger) -> list[tuple[sketch.Sketch, float]]:
    trend, layout = _stored(ledger), ledger.terms.layout
    sketches = [(np.zeros(sketch.SIZE, np.int64), 1.0)] * len(layout.groups)
    if trend is not None and ledger.party.plan.filtered:
        for index, own in enumerate(trend[record.span] for record in layout.records):
            scale = fit_scale(max(peak(own), 2.0**-400), _ROOM)
            sketches[index] = (
                sketch.sketch(ledger.sketch_seed, encode([(own, scale)]), index),
                scale,
            )
    return sketches


def update_trend(ledger: Ledger, total: Words) -> None:
    terms, old = ledger.terms, _stored(ledger)
    place, dtype = _place(ledger)
    # Two keys take turns, so that a step that is done again after a crash counts once.
    key = f"{place}/{'b' if ledger.state.reputation.trend.endswith('/a') else 'a'}"
    ledger.remember(trend=key)
    ledger.store.erase(key)  # ext4 would flush a file that replaces another
    with ledger.store.writer(key, terms.layout.parameters.size * dtype.itemsize) as write:
        for index, record in enumerate(terms.layout.records):
            divisor = math.fsum(terms.factor(site, index) for site in ledger.accepted)
            for span in read_once((total if old is None else old)[record.span]):
                chunk = total[record.span][span] * ((1 - KEEP) / divisor)
                chunk = chunk.astype(dtype, copy=False)
                if old is not None:
                    chunk += KEEP * old[record.span][span]
                write(raw(chunk))


def _place(ledger: Ledger) -> tuple[str, np.dtype[np.floating]]:
    """A model with other tensors starts a trend of its own."""
    floats = ledger.terms.layout.parameters.slots
    dtype = np.result_type(np.float32, *{slot.dtype for slot in floats})
    model = digest(
        "trend", dtype.name, *(part for slot in floats for part in (slot.name, slot.size))
    )
    return f"{TREND}/{model.hex()}", dtype


def _stored(ledger: Ledger) -> Array | None:
    place, dtype = _place(ledger)
    key = ledger.state.reputation.trend
    data = ledger.store.get(key) if key.startswith(place) else None
    return None if data is None else np.frombuffer(data, dtype)
