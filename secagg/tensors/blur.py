"""Spreading each value of an update over all the numbers that round to it in its type.

Values with few bits lie on a lattice. Under public, unequal weights a precise sum of them then has
only one solution, which is every site's value. A blurred value lies on no lattice, and is off by no
more than its type had already rounded it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from secagg.crypto.hashing import derive, digest
from secagg.crypto.masks import CHUNK, key_stream
from secagg.tensors.layout import Array, Tensors, raw, spans

_SAMPLE = 1024
_ENOUGH_STEPS = 2.0**16  # two changes of this many steps have more bits than a sum
_FEWEST_WITNESSES = 4
_FINE_BITS = 2**13 - 1  # those of a float32 that neither narrower type has


@dataclass(frozen=True)
class Precision:
    """A floating-point type, by its significant bits and its least exponent as `frexp` has it."""

    bits: int
    lowest: int

    def steps(self, values: Array) -> Array:
        """Return the distance from each value to the next larger one of this type."""
        exponents = np.maximum(np.frexp(values)[1], self.lowest)
        return np.asarray(np.ldexp(1.0, exponents - self.bits))

    def holds(self, values: Array) -> bool:
        chunks = (values[span] for span in spans(len(values), CHUNK))
        with np.errstate(invalid="ignore"):  # an infinity is in every type
            return not any((np.modf(each / self.steps(each))[0] != 0).any() for each in chunks)


BFLOAT16, FLOAT16, FLOAT32 = Precision(8, -125), Precision(11, -13), Precision(24, -125)


class Blurred(Mapping[str, Array]):
    """An update whose coarse tensors are blurred as they are read. What did not change stays.

    With no `secret`, as in an experiment, the randomness follows from the update and the site's
    name, so that runs repeat, and float32 is left as it is.
    """

    def __init__(
        self,
        update: Tensors,
        model: Tensors | None,
        floats: Iterable[str],
        site: str,
        secret: bytes | None,
    ) -> None:
        self._update, self._model = update, model
        single = [name for name in floats if update[name].itemsize <= 4 and update[name].size]
        self.coarse = {name: FLOAT16 for name in single if update[name].dtype == np.float16}
        single = [name for name in single if update[name].dtype == np.float32]
        short = [n for n in single if not (update[n].flat[:16].view(np.uint32) & _FINE_BITS).any()]
        for narrow in (BFLOAT16, FLOAT16) if short else ():
            self.coarse |= self._widened([n for n in short if n not in self.coarse], narrow)
        if secret and model:
            rest = (name for name in single if name not in self.coarse)
            self.coarse |= {name: FLOAT32 for name in rest if self._barely_moved(name)}
        parts = (raw(np.ravel(update[name])) for name in sorted(self.coarse))
        self._seed = secret or digest("blur seed", site, *parts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._update)

    def __len__(self) -> int:
        return len(self._update)

    def __getitem__(self, name: str) -> Array:
        if (precision := self.coarse.get(name)) is None:
            return self._update[name]
        values, old = self._update[name].astype(np.float64, order="C"), self._old(name)
        stream = key_stream(derive(self._seed, "blur", name))
        for span in spans(values.size, CHUNK):
            chunk = values.reshape(-1)[span]
            shift = np.frombuffer(stream.update(bytes(4 * len(chunk))), "<i4") * 2.0**-32
            # Just below a power of two, the steps are half as long.
            shift *= precision.steps(chunk * (1 + shift * 2.0**-precision.bits))
            chunk += np.sign(chunk) * shift * (chunk != old[span])
        return values

    def _old(self, name: str) -> Array:
        size = self._update[name].size
        return self._model[name].reshape(-1) if self._model else np.broadcast_to(0.0, size)

    def _changed(self, name: str) -> tuple[Array, Array]:
        """Return some of the values that changed, and what they were."""
        new, old = self._update[name].reshape(-1), self._old(name)
        every = len(new) // _SAMPLE | 1
        new, old = new[::every].astype(np.float64), old[::every]
        changed = (new != old) & (new != 0) & np.isfinite(new)
        return new[changed], old[changed]

    def _widened(self, names: list[str], narrow: Precision) -> dict[str, Precision]:
        """Return the float32 tensors that came from a narrower type: NumPy has no bfloat16.

        Round numbers fit that type too, but seldom need its last bit.
        """
        flat = {name: self._update[name].reshape(-1) for name in names}
        samples = {name: self._changed(name)[0] for name in names if narrow.holds(flat[name][:16])}
        fitting = [name for name, sample in samples.items() if narrow.holds(sample)]
        values = np.concatenate([np.zeros(0), *(samples[name] for name in fitting)])
        steps = narrow.steps(values)
        odd = values[(values / steps % 2 == 1) & (steps < 1)]
        shown = 3 * len(odd) >= len(values) and len(np.unique(odd)) >= _FEWEST_WITNESSES
        return {name: narrow for name in fitting if shown and narrow.holds(flat[name])}

    def _barely_moved(self, name: str) -> bool:
        new, old = self._changed(name)
        moved = np.abs(new - old) >= _ENOUGH_STEPS * FLOAT32.steps(new)
        return 2 * int(moved.sum()) <= len(new)
