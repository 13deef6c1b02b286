"""Trees as a model in XGBoost's JSON format."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from secagg.data.quantiles import narrowed
from secagg.errors import ConfigError
from secagg.export.graphs import ABOUT, Run
from secagg.export.whole_model import CATEGORIES, NUMBERS, WholeModel
from secagg.tensors.layout import Array, Tensors
from secagg.training.trees.forest import Forest, unpacked
from secagg.training.trees.trainer import TreeTrainer

_NO_CHILD, _NO_PARENT = -1, 2**31 - 1
_BEYOND_ALL = float(np.finfo(np.float32).max)


def write_booster(trainer: TreeTrainer, model: Tensors, whole: WholeModel, path: Path) -> Run:
    """Write the model. It takes the numbers and then the categories' codes, with NaN for none."""
    import xgboost

    if path.suffix != ".json":
        raise ConfigError("--out: XGBoost goes by a file's ending, so name it NAME.json")
    learner = _learner(trainer, Forest.of(model)) | {"attributes": {ABOUT: json.dumps(whole.about)}}
    path.write_text(json.dumps({"learner": learner, "version": [2, 0, 0]}), "utf-8")
    booster = xgboost.Booster(model_file=path)

    def run(inputs: Any) -> list[Array]:
        parts = [inputs[NUMBERS].numpy()] if NUMBERS in inputs else []
        if (codes := inputs.get(CATEGORIES)) is not None:
            parts.append(np.where(codes < 0, np.nan, codes))
        found = booster.inplace_predict(np.hstack(parts))
        return [np.stack([1 - found, found], axis=1) if trainer.classes == 2 else found]

    return run


def _learner(trainer: TreeTrainer, forest: Forest) -> dict[str, Any]:
    schema, classes, outputs = trainer.schema, trainer.classes, forest.outputs
    places = list(np.ndindex(len(forest), outputs))
    kind = {0: "reg:squarederror", 2: "binary:logistic"}.get(classes, "multi:softprob")
    return {
        "feature_names": [
            re.sub(r"[\[\]<]", "_", name) for name in (*schema.numbers, *schema.categories)
        ],
        "feature_types": ["float"] * len(schema.numbers) + ["c"] * len(schema.categories),
        "objective": {
            "name": kind,
            "reg_loss_param": {"scale_pos_weight": "1"},
            "softmax_multiclass_param": {"num_class": str(classes)},
        },
        "learner_model_param": {
            "base_score": str(0.5 if classes else trainer.statistics.mean[-1]),
            "num_class": str(classes if outputs > 1 else 0),
            "num_feature": str(len(schema.columns)),
            "num_target": "1",
        },
        "gradient_booster": {
            "name": "gbtree",
            "model": {
                "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(places))},
                "iteration_indptr": list(range(0, len(places) + 1, outputs)),
                "tree_info": [output for _, output in places],
                "trees": [_Tree(trainer, forest, at).saved(n) for n, at in enumerate(places)],
            },
        },
    }


class _Tree:
    """One tree as XGBoost lists it: with no idle node, and each node's children side by side."""

    def __init__(self, trainer: TreeTrainer, forest: Forest, place: tuple[int, ...]) -> None:
        self._schema, self._bins = trainer.schema, trainer.bins
        self._feature, self._right = forest.feature[place], unpacked(forest.right[place])
        self._gain, self._rows = forest.gain[place], forest.rows[place]
        self._value = forest.value[place] * (1 if trainer.classes else trainer.statistics.scale[-1])
        self._lists: dict[str, list[Any]] = defaultdict(list)

    def saved(self, number: int) -> dict[str, Any]:
        nodes, inner = [(0, _NO_PARENT)], len(self._feature)
        for index, (node, parent) in enumerate(nodes):  # which grows as it is read
            while node < inner and not self._right[node].any():
                node = 2 * node + 1
            leaves = self._leaves_under(node)
            rows = np.maximum(self._rows[leaves], 1e-9)
            value = float(np.average(self._value[leaves], weights=rows))
            self._add(parents=parent, base_weights=value, sum_hessian=float(rows.sum()))
            if node < inner:
                self._add(left_children=len(nodes), right_children=len(nodes) + 1)
                self._add_split(index, node)
                nodes += [(2 * node + 1, index), (2 * node + 2, index)]
            else:
                self._add(left_children=_NO_CHILD, right_children=_NO_CHILD, loss_changes=0.0)
                self._add(split_indices=0, split_type=0, split_conditions=value, default_left=0)
        sizes = {"num_nodes": len(nodes), "num_feature": len(self._bins), "size_leaf_vector": 1}
        empty = {f"categories{end}": [] for end in ("", "_nodes", "_segments", "_sizes")}  # type: ignore[var-annotated]
        return {
            **empty,
            **self._lists,
            "id": number,
            "tree_param": {k: str(v) for k, v in sizes.items()},
        }

    def _leaves_under(self, node: int) -> slice:
        first, last, inner = node, node, len(self._feature)
        while first < inner:
            first, last = 2 * first + 1, 2 * last + 2
        return slice(first - inner, last - inner + 1)

    def _add_split(self, index: int, node: int) -> None:
        feature, (when_missing, *right) = int(self._feature[node]), self._right[node].tolist()
        self._add(split_indices=feature, default_left=1 - when_missing)
        self._add(loss_changes=float(self._gain[node]))
        if feature < len(self._schema.numbers):
            # Here a value at a cut goes left, and in XGBoost only one below the threshold does.
            above = np.nextafter(narrowed(self._bins[feature].cuts), np.float32(np.inf)).tolist()
            on_left = right[: len(above) + 1].count(0)
            self._add(split_type=0, split_conditions=[-_BEYOND_ALL, *above, _BEYOND_ALL][on_left])
        elif codes := np.flatnonzero(right).tolist():
            start = len(self._lists["categories"])
            self._add(
                categories_nodes=index, categories_segments=start, categories_sizes=len(codes)
            )
            self._add(split_type=1, split_conditions=0.0)
            self._lists["categories"] += codes
        else:  # XGBoost has no empty set of categories
            self._add(split_type=0, split_conditions=_BEYOND_ALL)

    def _add(self, **values: object) -> None:
        for name, value in values.items():
            self._lists[name].append(value)
