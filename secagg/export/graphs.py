"""A whole model as a graph: a PyTorch program, or ONNX. Each is read back as a user would."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map

from secagg.export.whole_model import CATEGORIES, WholeModel, as_array
from secagg.tensors.layout import Array

ABOUT = "about.json"
_TRACED_ROWS = 3  # PyTorch takes a size of 0 or 1 for a constant
_EMPTY, _UNKNOWN = -1, -2

Run = Callable[[Any], list[Array]]  # the written file's outputs for one batch


def write_program(whole: WholeModel, path: Path) -> Run:
    program = _traced(whole)
    program.example_inputs = None  # which would be saved, and may be a site's data
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # the paths and lines of the source
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={ABOUT: json.dumps(whole.about)})
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda inputs: [as_array(each) for each in tree_leaves(module(inputs))]


def write_onnx(whole: WholeModel, path: Path) -> Run:
    import onnxruntime
    from onnxscript import ir

    names, categories = whole.input_names, whole.about.get(CATEGORIES)
    program = torch.onnx.export(
        _traced(whole), input_names=names, output_names=list(whole.expected), verbose=False
    )
    if program is None:
        raise RuntimeError("PyTorch's exporter gave no model")
    graph = program.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # the paths and lines of the source
    for value in graph.inputs:  # a size that turned out fixed comes as a name, such as "10"
        value.shape = ir.Shape([int(str(n)) if str(n).isdigit() else n for n in value.shape or ()])
    program.model.metadata_props[ABOUT] = json.dumps(whole.about)
    if categories:
        _take_text(graph, list(categories.values()))
    program.save(path, external_data=False)  # unless it is too large for one file
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(inputs: Any) -> list[Array]:
        feed = dict(zip(names, (each.numpy() for each in tree_leaves(inputs)), strict=True))
        if categories:
            columns = zip(categories.values(), feed[CATEGORIES].T, strict=True)
            texts = [np.array([*known, ""], object)[codes] for known, codes in columns]
            feed[CATEGORIES] = np.stack(texts, axis=1)
        return list(session.run(None, feed))

    return run


def _traced(whole: WholeModel) -> ExportedProgram:
    """Return the module's graph, with each size of its inputs left free where the model allows."""
    inputs = whole.first_rows(_TRACED_ROWS)
    free = tree_map(lambda tensor: dict.fromkeys(range(tensor.ndim), Dim.AUTO), inputs)
    module = whole.module.requires_grad_(False)
    return torch.export.export(module, (inputs,), dynamic_shapes=(free,))


def _take_text(graph: Any, categories: list[list[str]]) -> None:
    """Make the graph take each category as its text, which PyTorch has no tensor for."""
    from onnxscript import ir

    codes = graph.inputs[-1]
    texts = ir.Value(name=CATEGORIES, type=ir.TensorType(ir.DataType.STRING), shape=codes.shape)
    each = {"axis": 1, "num_outputs": len(categories)}
    split = ir.node("Split", [texts], each, num_outputs=len(categories))
    encoders = [
        ir.node(
            "LabelEncoder",
            [column],
            {
                "keys_strings": ["", *known],
                "values_int64s": list(range(_EMPTY, len(known))),
                "default_int64": _UNKNOWN,
            },
            domain="ai.onnx.ml",
        )
        for column, known in zip(split.outputs, categories, strict=True)
    ]
    joined = ir.node("Concat", [encoder.outputs[0] for encoder in encoders], {"axis": 1})
    nodes = [split, *encoders, joined]
    for index, value in enumerate(value for node in nodes for value in node.outputs):
        value.name = f"{CATEGORIES}.{index}"
    ir.convenience.replace_all_uses_with(codes, joined.outputs[0])
    graph.inputs[-1] = texts
    graph.insert_before(graph[0], nodes)
    graph.opset_imports["ai.onnx.ml"] = 2
