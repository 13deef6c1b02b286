import gzip

import numpy as np
import pytest

from secagg import SecAggError
from secagg.config.data import Data
from secagg.data.images import load_examples, split

RNG = np.random.default_rng


def idx(values):
    return (
        bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes() + values.tobytes()
    )


@pytest.fixture
def folder(tmp_path):
    for part in ("train", "t10k"):
        images = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{part}-labels.idx1-ubyte").write_bytes(idx(np.array([9, 0, 4], np.uint8)))
    return tmp_path


def load(folder):
    return load_examples(Data(name="fashion-mnist", path=str(folder)), RNG(0))


def test_idx_files_are_read_packed_or_not_and_under_either_name(folder):
    train, _ = load(folder)
    assert train.labels.tolist() == [9, 0, 4]
    np.testing.assert_allclose(train.images[2] * 255, [[8, 9], [10, 11]])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train-labels.idx1-ubyte", idx(np.zeros(3, np.uint8))[:-1], "holds 2 values"),
        ("train-labels.idx1-ubyte", idx(np.zeros(2, np.uint8)), "3 train images have 2 labels"),
        ("train-labels.idx1-ubyte", idx(np.full(3, 10, np.uint8)), "label is 10"),
        ("train-labels.idx1-ubyte", b"<html>Not found</html>", "not an IDX file of labels"),
        ("train-images-idx3-ubyte.gz", gzip.compress(bytes(99), mtime=0)[:-9], "cannot read"),
        ("t10k-labels.idx1-ubyte", None, "has no t10k-labels"),
    ],
)
def test_a_damaged_or_missing_file_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content) if content else (folder / name).unlink()
    with pytest.raises(SecAggError, match=f"data.path: .*{cause}"):
        load(folder)


def test_the_real_fashion_mnist(fashion_mnist):
    train, test = load(fashion_mnist)
    assert (train.images.shape, len(test)) == ((60_000, 28, 28), 10_000)


@pytest.mark.parametrize(
    ("data", "skewed"), [(Data(), False), (Data(split="dirichlet", alpha=0.01), True)]
)
def test_a_split_gives_each_example_to_one_site_and_each_site_some(data, skewed):
    labels = np.arange(2000) % 10
    shards = split(labels, 20, data, RNG(0))
    assert sorted(np.concatenate(shards)) == list(range(2000))
    assert min(map(len, shards)) > 0
    commonest = np.mean([np.bincount(labels[shard]).max() / len(shard) for shard in shards])
    assert (commonest > 0.6) == skewed
