"""The shipped image data sets, and how examples are split among sites and into batches."""

import gzip
import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secagg.config.data import Data
from secagg.config.schema import Config
from secagg.errors import ConfigError

CLASSES = 10
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Images:
    """These are images with their labels: a whole set, or one batch."""

    images: NDArray[np.float32]  # square, from 0 to 1
    labels: Indices

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Indices) -> "Images":
        """Return a copy of the images at the positions `rows`."""
        return Images(self.images[rows], self.labels[rows])

    def as_batch(self) -> tuple[NDArray[np.float32], Indices]:
        """Return inputs and targets for a model, with the axis of channels that PyTorch expects."""
        return self.images[:, None], self.labels


@dataclass(frozen=True)
class ImageDataset:
    """An image data set holds training and test images, and says which site has which."""

    train: Images
    test: Images
    shards: list[Indices]  # each site's rows of `train`


def load_dataset(config: Config) -> ImageDataset:
    """Return the images that the config names, split among its sites."""
    rng = np.random.default_rng(config.seed)
    train, test = load_examples(config.data, rng)
    return ImageDataset(train, test, split(train.labels, config.sites, config.data, rng))


def load_examples(data: Data, rng: np.random.Generator) -> tuple[Images, Images]:
    """Return the training images and the test images."""
    if data.name == "digits":
        return _digits(rng)
    folder = Path(data.path) if data.path else DEBIAN_FASHION_MNIST
    if not folder.is_dir():
        raise ConfigError(
            f"data.path: there is no folder {folder}. Name the one with Fashion-MNIST's four IDX "
            "files, or install Debian's dataset-fashion-mnist"
        )
    train, test = _idx_images(folder, "train"), _idx_images(folder, "t10k")
    if train.images.shape[1:] != test.images.shape[1:]:
        raise ConfigError(f"data.path: the training and test images in {folder} differ in size")
    return train, test


def split(labels: Indices, sites: int, data: Data, rng: np.random.Generator) -> list[Indices]:
    """Return each site's positions in `labels`, shared out as `data.split` says."""
    if data.split == "own":
        return [np.arange(len(labels))] * sites
    if len(labels) < sites:
        raise ConfigError(f"sites: {sites} cannot share {len(labels)} training examples")
    order = rng.permutation(len(labels))
    if data.split == "iid":
        return np.array_split(order, sites)
    # Each site first gets one example, since a skewed draw could leave it with none.
    shards, rest = [[order[site : site + 1]] for site in range(sites)], order[sites:]
    for label in np.unique(labels):
        rows = rest[labels[rest] == label]
        cuts = np.cumsum(rng.dirichlet(np.full(sites, data.alpha)))[:-1] * len(rows)
        for shard, part in zip(shards, np.split(rows, cuts.round().astype(int)), strict=True):
            shard.append(part)
    return [np.concatenate(shard) for shard in shards]


def batch_positions(config: Config, count: int, seed: list[int]) -> Iterator[Indices]:
    """Return a site's batches for one round, each as positions among its `count` examples."""
    training, rng = config.training, np.random.default_rng(seed)
    per_epoch = math.ceil(count / training.batch_size)
    epochs = (np.array_split(rng.permutation(count), per_epoch) for _ in itertools.count())
    steps = training.steps or training.epochs * per_epoch
    return itertools.islice(itertools.chain.from_iterable(epochs), steps)


def sklearn_file(name: str) -> Path:
    """Return the path of a data file that scikit-learn ships.

    Importing scikit-learn to load it would add two seconds to every process's start.
    """
    return Path(str(distribution("scikit-learn").locate_file(f"sklearn/datasets/data/{name}")))


def _digits(rng: np.random.Generator) -> tuple[Images, Images]:
    pixels, labels = np.hsplit(np.loadtxt(sklearn_file("digits.csv.gz"), delimiter=","), [-1])
    images = (pixels.reshape(-1, 8, 8) / 16).astype(np.float32)
    everything = Images(images, labels.ravel().astype(np.int64))
    test, train = np.split(rng.permutation(len(everything)), [len(everything) // 5])
    return everything.take(train), everything.take(test)


def _idx_images(folder: Path, part: str) -> Images:
    images = read_idx(folder, f"{part}-images", dimensions=3)
    labels = read_idx(folder, f"{part}-labels", dimensions=1)
    if len(images) != len(labels):
        raise ConfigError(f"data.path: {len(images)} {part} images have {len(labels)} labels")
    if labels.max() >= CLASSES:
        raise ConfigError(f"data.path: a {part} label is {labels.max()}; they run from 0 to 9")
    return Images(np.divide(images, 255, dtype=np.float32), labels.astype(np.int64))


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
