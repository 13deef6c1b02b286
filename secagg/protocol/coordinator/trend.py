"""The trend: a running average of the parameters' mean change, which a rule sees as a sketch."""

import math

import numpy as np

from secagg.crypto.hashing import digest
from secagg.crypto.masks import CHUNK, Words
from secagg.protocol.coordinator.ledger import TREND, Ledger
from secagg.tensors import sketch
from secagg.tensors.change import peak
from secagg.tensors.fixed_point import encode, fit_scale
from secagg.tensors.layout import Array, raw, spans

KEEP = 0.8
_ROOM = 2.0**20  # for its largest value: ample precision, and small enough for the fast sketch


def trend_sketch(ledger: Ledger) -> tuple[float, ...]:
    trend = _stored(ledger)
    if trend is None or not ledger.party.plan.filtered:
        return (0.0,) * sketch.SIZE
    scale = fit_scale(max(peak(trend), 2.0**-400), _ROOM)
    return tuple((sketch.sketch(ledger.sketch_seed, encode([(trend, scale)])) / scale).tolist())


def update_trend(ledger: Ledger, total: Words) -> None:
    terms, old = ledger.terms, _stored(ledger)
    divisor = math.fsum(terms.factor(site) for site in ledger.accepted)
    place, dtype = _place(ledger)
    # Two keys take turns, so that a step that is done again after a crash counts once.
    key = f"{place}/{'b' if ledger.state.reputation.trend.endswith('/a') else 'a'}"
    ledger.remember(trend=key)
    ledger.store.erase(key)  # ext4 would flush a file that replaces another
    with ledger.store.writer(key, terms.layout.parameters.size * dtype.itemsize) as write:
        for span in spans(terms.layout.parameters.size, CHUNK):
            chunk = (total[span] * ((1 - KEEP) / divisor)).astype(dtype, copy=False)
            if old is not None:
                chunk += KEEP * old[span]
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
