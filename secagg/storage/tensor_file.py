"""The safetensors format with no copy of the tensors, of which the library makes one or two."""

import json
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from safetensors.numpy import load

from secagg.crypto.hashing import Bytes
from secagg.tensors.layout import Array, Tensors, raw

_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_LONGEST_HEADER = 10**8  # as in the library
# In the order in which the library lays tensors out.
_TYPES = {"U64": "<u8", "I64": "<i8", "F64": "<f8", "C64": "<c8", "F32": "<f4", "U32": "<u4"}
_TYPES |= {"I32": "<i4", "F16": "<f2", "U16": "<u2", "I16": "<i2", "I8": "i1", "U8": "u1"}
_TYPES |= {"BOOL": "?"}
_CODES = {np.dtype(each): code for code, each in _TYPES.items()}


def file_pieces(tensors: Tensors, metadata: Mapping[str, str]) -> list[Bytes]:
    """Return the bytes that `safetensors.numpy.save` would give: a header, and then each tensor."""
    arrays = {
        name: np.asarray(values, values.dtype.newbyteorder("<"), order="C")
        for name, values in tensors.items()
    }
    header: dict[str, object] = {_METADATA: metadata}
    pieces: list[Bytes] = []
    end, ranks = 0, list(_CODES)
    for name in sorted(arrays, key=lambda name: (ranks.index(arrays[name].dtype), name)):
        values = arrays[name]
        offsets = end, (end := end + values.nbytes)
        header[name] = {
            "dtype": _CODES[values.dtype],
            "shape": values.shape,
            "data_offsets": offsets,
        }
        pieces.append(raw(values.reshape(-1)))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return [len(text).to_bytes(_LENGTH_BYTES, "little") + text, *pieces]


def tensors_in(data: Bytes) -> dict[str, Array]:
    """Return a file's tensors: views of it if `file_pieces` gives it, or else the library's copies.

    So no file means one thing here and another to the library.
    """
    with suppress(
        ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError
    ):
        length = min(int.from_bytes(data[:_LENGTH_BYTES], "little"), _LONGEST_HEADER)
        start = _LENGTH_BYTES + length
        header = json.loads(bytes(data[_LENGTH_BYTES:start]))
        metadata = {key: str(text) for key, text in header.pop(_METADATA).items()}
        views = {
            name: np.ndarray(
                each["shape"], _TYPES[each["dtype"]], data, start + each["data_offsets"][0]
            )
            for name, each in header.items()
        }
        pieces = file_pieces(views, metadata)
        if pieces[0] == data[:start] and sum(map(len, pieces)) == len(data):
            return views
    return load(bytes(data))
