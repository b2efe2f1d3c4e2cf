"""A model as the document that XGBoost loads.

Every node keeps its number, so XGBoost's leaf indices are those of `Booster.apply`.
"""

import json
from typing import Any

import numpy as np

from gpugbm.export.xgboost_categories import Categories, category_table
from gpugbm.model.model import Model
from gpugbm.model.tree import LEAF, Tree
from gpugbm.objectives.links import IDENTITY, MULTINOMIAL_LOGIT, SORTED
from gpugbm.objectives.registry import find_objective_type
from gpugbm_kernels.cpu import CpuDevice

FORMAT_VERSION = [3, 1, 0]  # the first with a base score per output, and with stored categories
_NO_PARENT = 2**31 - 1
_UNSEEN = -1  # in place of our code, for a value that only pads XGBoost's list
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def to_float32(values: Any) -> np.ndarray:
    """Round to the nearest, as XGBoost rounds its input, so a row on a threshold stays on it."""
    return np.clip(values, -_MAX_FLOAT32, _MAX_FLOAT32).astype(np.float32)


def to_document(model: Model, categories: dict[int, Categories], by_value: bool) -> dict[str, Any]:
    """The rounds that predictions use, as nested dicts, lists and arrays for `ubjson.dumps`.

    `categories` lists each categorical column's values in the order of XGBoost's codes. With
    `by_value`, the document includes the table by which XGBoost matches a frame's values to those.
    """
    schema, trees, n_outputs = model.schema, model.used_trees, model.n_outputs
    n_classes = n_outputs if model.link == MULTINOMIAL_LOGIT else 0
    # XGBoost stores the base score on the target's scale, unless the link mixes the outputs.
    link = IDENTITY if model.link in (MULTINOMIAL_LOGIT, SORTED) else model.link
    base_score = link.inverse(model.base_score[:, None], CpuDevice(1))[:, 0]
    columns = [categories.get(at, ()) for at in range(schema.n_features if categories else 0)]
    # For each of XGBoost's codes, ours. The categories (2, 5), padded to (0, ..., 5), give [-1, -1,
    # 0, -1, -1, 1].
    our_codes = {
        column: np.array([schema.codes[column].get(value, _UNSEEN) for value in values])
        for column, values in categories.items()
    }
    documents = [
        _tree_to_document(at, tree, schema.n_features, our_codes) for at, tree in enumerate(trees)
    ]
    return {
        "version": FORMAT_VERSION,
        "learner": {
            "attributes": {},
            "feature_names": [],
            "feature_types": ["c" if values else "float" for values in columns],
            "learner_model_param": {
                "base_score": json.dumps(to_float32(base_score).tolist(), separators=(",", ":")),
                "boost_from_average": "0",
                "num_class": str(n_classes),
                "num_feature": str(schema.n_features),
                "num_target": str(1 if n_classes else n_outputs),
            },
            "objective": {
                # The objective's class knows this name. A custom one takes a name with its link.
                "name": find_objective_type(model.objective, model.link).xgboost_objective,
                # XGBoost's objectives each need one of these entries, and ignore the others.
                "reg_loss_param": {"scale_pos_weight": "1"},
                "poisson_regression_param": {"max_delta_step": "0.7"},
                "softmax_multiclass_param": {"num_class": str(n_classes)},
                **_setting_entry(model.objective_setting),
            },
            "gradient_booster": {
                "name": "gbtree",
                "model": {
                    "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
                    "iteration_indptr": list(range(0, len(trees) + 1, n_outputs)),
                    "tree_info": [index % n_outputs for index in range(len(trees))],
                    "trees": documents,
                    "cats": category_table(columns if by_value else []),
                },
            },
        },
    }


def _setting_entry(setting: Any) -> dict[str, Any]:
    """XGBoost needs the levels of several quantiles, and the distribution of survival times."""
    match setting:
        case [*levels]:
            return {"quantile_loss_param": {"quantile_alpha": json.dumps(levels)}}
        case {"distribution": name, "scale": scale}:
            entry = {"aft_loss_distribution": name, "aft_loss_distribution_scale": str(scale)}
            return {"aft_loss_param": entry}
    return {}


def _tree_to_document(
    index: int, tree: Tree, n_features: int, our_codes: dict[int, np.ndarray]
) -> dict[str, Any]:
    """One tree, as arrays with an entry for each node. XGBoost insists on each array's dtype.

    Its categorical splits list the codes that go right, where ours list those that go left. The
    lists lie end to end in "categories", and three arrays give each one's node, start and length.
    """
    splits = tree.feature != LEAF
    categorical = np.array(sorted(tree.categories), np.int32)
    go_right = [_going_right(tree, node, our_codes[tree.feature[node]]) for node in categorical]
    sizes = np.array([len(codes) for codes in go_right], np.int64)
    return {
        "id": index,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(n_features),
            "num_nodes": str(len(splits)),
            "size_leaf_vector": "1",
        },
        # Split number k is the parent of the nodes 2k + 1 and 2k + 2.
        "parents": np.append(_NO_PARENT, np.flatnonzero(splits).repeat(2)).astype(np.int32),
        "left_children": tree.left.astype(np.int32),
        "right_children": (tree.left + splits).astype(np.int32),
        "split_indices": (tree.feature * splits).astype(np.int32),
        "split_conditions": to_float32(np.where(splits, tree.threshold, tree.value)),
        "split_type": np.isin(range(len(splits)), categorical).astype(np.uint8),
        "default_left": tree.missing_left.astype(np.uint8),
        "base_weights": to_float32(tree.value),
        "loss_changes": to_float32(tree.gain),
        "sum_hessian": to_float32(tree.cover),
        "categories": np.concatenate([np.empty(0), *go_right]).astype(np.int32),
        "categories_nodes": categorical,
        "categories_segments": np.cumsum(sizes) - sizes,
        "categories_sizes": sizes,
    }


def _going_right(tree: Tree, node: int, our_codes: np.ndarray) -> np.ndarray:
    """XGBoost's codes that a categorical split sends right.

    A value that training did not see goes where missing values go. XGBoost refuses an empty list,
    so each ends with a spare code that no value has. For example, if `our_codes` is that of the
    categories (2, 5), and the split sends 2 and missing values left, the result is [5, 6].
    """
    listed = np.isin(our_codes, tree.categories[node])
    goes_left = np.where(our_codes == _UNSEEN, tree.missing_left[node], listed)
    return np.flatnonzero(np.append(~goes_left, True))
