"""What a site makes of its seeds to hide a vector, and how the revealed ones open a sum."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import ClassVar

import numpy as np

from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import WORD, Mask, Masker, Words
from secagg.protocol.terms import Terms
from secagg.tensors import pages
from secagg.tensors.layout import Array, raw
from secagg.tensors.parallel import in_parts

_MOST_AT_ONCE = 16  # uploads, each of which may be an open file


class Cover(ABC):
    """A cover must be linear in the seeds' masks, so that a pair's two cancel in a sum."""

    value_bytes: ClassVar[int]  # in an upload
    # Whether an upload is the vector plus its masks' key streams. Any other cannot be made again.
    adds_masks: ClassVar[bool]

    @abstractmethod
    def hide(self, terms: Terms, masks: Iterable[Mask], chunks: Iterable[Words]) -> Iterator[Bytes]:
        """Yield a site's upload in pieces, given all of its masks."""

    @abstractmethod
    def add_up(self, terms: Terms, uploads: Iterable[Bytes]) -> Array:
        """Return the sum of the uploads, which is still hidden."""

    @abstractmethod
    def open(self, terms: Terms, masks: Iterable[Mask], total: Array) -> Words:
        """Open that sum, given the masks that do not cancel in it. It may be overwritten."""


class KeyStreams(Cover):
    """Each mask is a key stream, which is added to the vector modulo 2³²."""

    value_bytes, adds_masks = WORD.itemsize, True

    def hide(self, terms: Terms, masks: Iterable[Mask], chunks: Iterable[Words]) -> Iterator[Bytes]:
        masker = Masker(masks)
        for chunk in chunks:
            masker.apply(chunk)
            yield raw(chunk)

    def add_up(self, terms: Terms, uploads: Iterable[Bytes]) -> Array:
        total, waiting = np.zeros(terms.size, WORD), iter(uploads)
        # To start the threads takes about as long as to add a short upload.
        at_once = min(max(pages.LARGE_BYTES // total.nbytes, 1), _MOST_AT_ONCE)
        while some := list(islice(waiting, at_once)):
            in_parts(terms.size, partial(_add, total, some))
            del some  # before the next are read
        return total

    def open(self, terms: Terms, masks: Iterable[Mask], total: Array) -> Words:
        """All wait for this, so it uses all cores."""
        undone = [-mask for mask in masks]
        in_parts(terms.size, lambda part: Masker(undone, part.start).apply(total[part]))
        return total


def _add(total: Words, uploads: Iterable[Bytes], part: slice) -> None:
    own = total[part]
    for hidden in (np.frombuffer(each, WORD)[part] for each in uploads):
        for span in pages.read_once(hidden):
            own[span] += hidden[span]
