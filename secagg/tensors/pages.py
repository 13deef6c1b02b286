"""Handing memory back to the system, so that a process holds no more models than it is using."""

import ctypes
import gc
import mmap
from collections.abc import Iterator

import numpy as np

from secagg.crypto.masks import CHUNK
from secagg.tensors.layout import Array, Tensors, bytes_in, spans

LARGE_BYTES = 2**26  # a model or a vector of less is not worth the time that saving memory takes

_WINDOW = 64 * CHUNK
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it


def mapping_of(data: object) -> mmap.mmap | None:
    """Return the file that an array or a buffer lies in, if that is mapped for reading only."""
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    return data if isinstance(data, mmap.mmap) and memoryview(data).readonly else None


def let_go(values: Array) -> None:
    """Drop an array's pages if they are a file's. They come back if it is read again."""
    if values.size and (mapping := mapping_of(values)):
        first = np.frombuffer(mapping, np.uint8).ctypes.data
        start, stop = (each - first for each in np.lib.array_utils.byte_bounds(values))
        start -= start % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def read_once(flat: Array) -> Iterator[slice]:
    """Yield the spans of a vector's chunks, and let go of the pages that have been passed."""
    for window in spans(len(flat), _WINDOW):
        for start in range(window.start, window.stop, CHUNK):
            yield slice(start, min(start + CHUNK, window.stop))
        let_go(flat[window])


def reclaim(model: Tensors) -> None:
    """If the model is large, hand back the memory of its earlier copies.

    Flower leaves its records in reference cycles, and the allocator keeps what tensors it frees.
    """
    if bytes_in(model) >= LARGE_BYTES:
        gc.collect()
        if _TRIM:
            _TRIM(0)
