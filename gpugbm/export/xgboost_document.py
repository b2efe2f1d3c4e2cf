"""A model in XGBoost's JSON format, with every node under its own number."""

import json
from typing import Any

import numpy as np

from gpugbm.data.schema import Schema
from gpugbm.model.contents import Model
from gpugbm.model.links import to_target_scale
from gpugbm.model.tree import LEAF, Tree
from gpugbm_kernels.cpu import CpuDevice

FORMAT_VERSION = [3, 1, 0]  # the first with a base score per output, and with stored categories
_NO_PARENT = 2**31 - 1
_INT64_CATEGORIES = 15  # XGBoost's code for the type
_LARGEST = float(np.finfo(np.float32).max)
# A model does not record its objective's parameter, and to a prediction only the link matters. So
# an objective that has a parameter goes by its link.
_BY_NAME = {
    "absolute_error": "reg:absoluteerror",
    "gamma": "reg:gamma",
    "ndcg": "rank:ndcg",
}
_BY_LINK = {
    "identity": "reg:squarederror",
    "logistic": "binary:logistic",
    "softmax": "multi:softprob",
    "exp": "count:poisson",
}


def to_float32(values: Any) -> list[float]:
    """To the nearest, as XGBoost rounds its input: a row on a threshold then stays on it."""
    return np.clip(values, -_LARGEST, _LARGEST).astype(np.float32).tolist()


def to_document(model: Model, by_value: bool) -> dict[str, Any]:
    schema, trees, n_outputs = model._schema, model._used_trees, model.n_outputs
    n_classes = n_outputs if model._link == "softmax" else 0
    # XGBoost stores the base score on the target's scale, unless the link is softmax.
    link = "identity" if n_classes else model._link
    base_score = to_target_scale(link, model._base_score[:, None], CpuDevice(1))[:, 0]
    columns = [
        schema.categories.get(column, ())
        for column in range(schema.n_features if schema.categories else 0)
    ]
    return {
        "version": FORMAT_VERSION,
        "learner": {
            "attributes": {},
            "feature_names": [],
            "feature_types": ["c" if values else "float" for values in columns],
            "learner_model_param": {
                "base_score": json.dumps(to_float32(base_score), separators=(",", ":")),
                "boost_from_average": "0",
                "num_class": str(n_classes),
                "num_feature": str(schema.n_features),
                "num_target": str(1 if n_classes else n_outputs),
            },
            "objective": {
                "name": _BY_NAME.get(model._objective, _BY_LINK[model._link]),
                # Each objective reads its own entry.
                "reg_loss_param": {"scale_pos_weight": "1"},
                "poisson_regression_param": {"max_delta_step": "0.7"},
                "softmax_multiclass_param": {"num_class": str(n_classes)},
            },
            "gradient_booster": {
                "name": "gbtree",
                "model": {
                    "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
                    "iteration_indptr": list(range(0, len(trees) + 1, n_outputs)),
                    "tree_info": [index % n_outputs for index in range(len(trees))],
                    "trees": [_tree(index, tree, schema) for index, tree in enumerate(trees)],
                    "cats": _category_table(columns if by_value else []),
                },
            },
        },
    }


def _tree(index: int, tree: Tree, schema: Schema) -> dict[str, Any]:
    splits = tree.feature != LEAF
    categorical = sorted(map(int, tree.categories))
    # XGBoost lists the categories that go right. A spare code keeps the list from being empty.
    go_right = [
        np.setdiff1d(range(len(schema.categories[tree.feature[node]]) + 1), tree.categories[node])
        for node in categorical
    ]
    sizes = np.array([len(codes) for codes in go_right], np.int64)
    return {
        "id": index,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(schema.n_features),
            "num_nodes": str(len(splits)),
            "size_leaf_vector": "1",
        },
        "parents": [_NO_PARENT, *np.flatnonzero(splits).repeat(2).tolist()],
        "left_children": tree.left.tolist(),
        "right_children": (tree.left + splits).tolist(),
        "split_indices": (tree.feature * splits).tolist(),
        "split_conditions": to_float32(np.where(splits, tree.threshold, tree.value)),
        "split_type": np.isin(range(len(splits)), categorical).astype(int).tolist(),
        "default_left": tree.missing_left.astype(int).tolist(),
        "base_weights": to_float32(tree.value),
        "loss_changes": to_float32(tree.gain),
        "sum_hessian": to_float32(tree.cover),
        "categories": [code for codes in go_right for code in codes.tolist()],
        "categories_nodes": categorical,
        "categories_segments": (np.cumsum(sizes) - sizes).tolist(),
        "categories_sizes": sizes.tolist(),
    }


def _category_table(columns: list[tuple[Any, ...]]) -> dict[str, Any]:
    """What lets XGBoost match a frame's categories by value."""
    return {
        "enc": list(map(encode_categories, columns)),
        "feature_segments": np.cumsum([0, *map(len, columns)]).tolist() if columns else [],
        "sorted_idx": [code for values in columns for code in _search_order(values)],
    }


def _search_order(values: tuple[Any, ...]) -> list[int]:
    keys = [_signed_bytes(value) if isinstance(value, str) else value for value in values]
    return sorted(range(len(values)), key=keys.__getitem__)


def _signed_bytes(text: str) -> list[int]:
    """As XGBoost stores and compares text."""
    return np.frombuffer(text.encode(errors="surrogatepass"), np.int8).tolist()


def encode_categories(values: tuple[Any, ...]) -> dict[str, Any] | None:
    """One column's categories, if they are text or integers. XGBoost knows no others."""
    if all(isinstance(value, str) for value in values):
        texts = list(map(_signed_bytes, values))
        return {
            "offsets": np.cumsum([0, *map(len, texts)]).tolist() if texts else [],
            "values": [byte for text in texts for byte in text],
        }
    if all(isinstance(value, int) and -(2**63) <= value < 2**63 for value in values):
        return {"type": _INT64_CATEGORIES, "values": list(values)}
    return None
