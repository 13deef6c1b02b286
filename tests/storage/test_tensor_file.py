"""Files of tensors, written and read with no copy, beside the library's."""

import json

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load, save

from secagg.storage.model_file import set_aside
from secagg.storage.tensor_file import file_pieces, tensors_in
from secagg.tensors import pages

TYPES = "? u1 i1 i2 u2 f2 i4 u4 f4 c8 f8 i8 u8 >f4".split()  # noqa: SIM905
NAMES = ["b", "a", "B", 'quo"te\\', "é»\U0001f600", "\uffff", "\x01\n\x7f", ""]
SHAPES = [(), (0,), (3,), (2, 0), (2, 3)]
TENSORS = {
    f"{name}{index}{shape}": np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    for index, dtype in enumerate(TYPES[::-1])
    for name in NAMES
    for shape in SHAPES
}


@pytest.mark.parametrize("card", ["", "x" * 3, '{"é": "\\u00e9\t"}'])
@pytest.mark.parametrize("tensors", [TENSORS, {}])
def test_the_pieces_are_the_librarys_bytes(tensors, card):
    assert b"".join(file_pieces(tensors, {"secagg": card})) == save(tensors, {"secagg": card})


def test_a_transposed_tensor_is_written_in_the_order_of_its_rows():
    tensor = np.arange(6.0).reshape(2, 3).T
    assert (load(b"".join(file_pieces({"x": tensor}, {})))["x"] == tensor).all()


def test_a_file_is_read_where_it_lies():
    data = save(TENSORS, {"secagg": "{}"})
    found, wanted = tensors_in(memoryview(data)), load(data)
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_array_equal(found[name], values, strict=True)
        assert not values.size or np.shares_memory(found[name], np.frombuffer(data, np.uint8))


def with_header(body, **offsets):
    header = {"__metadata__": {}} | {
        name: {"dtype": "U8", "shape": [4], "data_offsets": at} for name, at in offsets.items()
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + body


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff" * 9,
        with_header(bytes(8), a=[0, 4], b=[0, 4]),
        with_header(bytes(9), a=[0, 4], b=[4, 8]),
        with_header(bytes(7), a=[0, 4], b=[4, 8]),
        with_header(bytes(4), a=[-4, 0]),
    ],
)
def test_a_file_that_the_library_refuses_is_refused(data):
    with pytest.raises(SafetensorError):
        tensors_in(data)


def test_a_file_in_another_order_is_read_too():
    assert tensors_in(with_header(bytes(range(8)), a=[4, 8], b=[0, 4]))["a"][0] == 4


@pytest.mark.parametrize("folder", ["", "missing"])
def test_a_large_model_is_set_aside_on_disk_or_else_in_memory(monkeypatch, tmp_path, folder):
    monkeypatch.setattr(pages, "LARGE_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / folder))
    model = {"z": np.ones(3, np.float32), "a": np.array(7)}
    kept = set_aside(model)
    model["z"][:] = 0
    assert [(name, each.tolist()) for name, each in kept.items()] == [("z", [1, 1, 1]), ("a", 7)]
    assert (pages.mapping_of(kept["z"]) is None) == bool(folder)
    assert not list(tmp_path.iterdir())
