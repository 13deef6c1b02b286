"""IDX files of unsigned bytes, as MNIST and Fashion-MNIST come."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secagg.errors import ConfigError

_UNSIGNED_BYTE = 8


def read_idx(folder: Path, stem: str, dimensions: int) -> NDArray[np.uint8]:
    """Return the array in the folder's IDX file whose name starts with `stem`, gzipped or not."""
    # Some archivers unpack train-images-idx3-ubyte.gz as train-images.idx3-ubyte.
    found = sorted(
        path for path in folder.glob(f"{stem}[-.]idx{dimensions}-ubyte*") if path.is_file()
    )
    if not found:
        raise ConfigError(f"data.path: {folder} has no {stem}-idx{dimensions}-ubyte, or its .gz")
    path = found[0]
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"data.path: cannot read {path}: {error}") from None
    start = 4 + 4 * dimensions
    if len(data) < start or data[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
        raise ConfigError(f"data.path: {path} is not an IDX file of {stem.split('-')[1]}")
    shape = np.frombuffer(data[4:start], ">u4").tolist()
    if not 0 < math.prod(shape) == len(data) - start:
        raise ConfigError(
            f"data.path: {path} holds {len(data) - start} values, and its header promises "
            f"{math.prod(shape)}: it is empty or damaged"
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
