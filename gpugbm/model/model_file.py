"""Saves and loads models. docs/model-format.md describes the format.

There are two layers. `to_document` and `from_document` convert between a `Model` and a *document*
of plain JSON values, which is also what a pickle and a checkpoint hold. `write` and `read` put a
document in a file, with a checksum.

Kernels do not check their indices, so a malformed tree could crash the process. Every document is
therefore checked in full as it is read. Unknown keys are ignored, so that a later release can add
what prediction does not need without a new version.
"""

import hashlib
import json
import math
from copy import deepcopy
from typing import IO, Any, cast

import numpy as np

from gpugbm import storage
from gpugbm.checks import require
from gpugbm.data.schema import Schema
from gpugbm.model import checkpoint_file, class_labels, column_entries, format_1
from gpugbm.model.fit_record import FitRecord, first_values
from gpugbm.model.model import Model
from gpugbm.model.tree import LEAF, NODE_DTYPES, Tree
from gpugbm.objectives.links import LINKS

FORMAT, VERSION = "gpugbm", 2
# A dtype's kind -> the Python types that a list for it may hold.
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "f": {int, float}}
_NOT_IN_JSON = ("inf", "-inf", "nan")
_LONG_LISTS = ("columns", "trees")


def write(model: Model, target: storage.Location | IO[Any]) -> None:
    document = to_document(model)
    content = _lay_out(document | {"checksum": _checksum(document)}).encode()
    if storage.is_open_file(target):
        storage.write_open_file(target, content)
    else:
        storage.write(*storage.locate(cast(storage.Location, target)), content)


def read(source: storage.Location | IO[Any]) -> Model:
    """Load a model's file, a checkpoint, or the only checkpoint in a folder."""
    if storage.is_open_file(source):
        path, content = "the open file", storage.read_open_file(source)
        if not content:
            raise ValueError("The open file is empty, or at its end: rewind it with seek(0).")
    else:
        files, path = storage.locate(cast(storage.Location, source))
        if files.isdir(path):
            path = checkpoint_file.only_one_in(files, path)
        content = storage.read(files, path)
    try:
        if checkpoint_file.is_checkpoint(content):
            return from_document(checkpoint_file.unpack(content).get("booster"))
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"It is damaged, or not a gpugbm model: no JSON ({error}).") from None
        _check_header(document)
        if document.pop("checksum", None) != _checksum(document):
            raise ValueError("The model is damaged or was edited: its checksum does not match.")
        return from_document(document)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from error


def to_state(model: Model) -> dict[str, Any]:
    """The document as a pickle holds it, with its long lists as JSON text.

    skops, with which MLflow stores estimators, would spend some 200 bytes on each of their numbers.
    """
    document = to_document(model)
    return document | {key: _to_json(document[key]) for key in _LONG_LISTS}


def from_state(state: dict[str, Any]) -> Model:
    """Undo `to_state`. A pickle of release 0.1.0 holds the plain document."""
    _check_header(state)
    texts = (key for key in _LONG_LISTS if isinstance(state.get(key), str))
    return from_document(state | {key: json.loads(state[key]) for key in texts})


def _lay_out(document: dict[str, Any]) -> str:
    """JSON with a line for each key, parameter, column and tree, so that a person can read it."""

    def indented(value: Any) -> str:
        if isinstance(value, dict) and value:
            lines = [f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()]
            return "{\n  " + ",\n  ".join(lines) + "\n }"
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(_to_json, value)) + "\n ]"
        return json.dumps(value)

    entries = (f" {json.dumps(key)}: {indented(value)}" for key, value in document.items())
    return "{\n" + ",\n".join(entries) + "\n}\n"


def _to_json(value: Any, sort_keys: bool = False) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys)


def _checksum(document: dict[str, Any]) -> str:
    """Hash the values rather than the file's bytes, so that re-indenting it does no harm.

    Nor do other line endings, or another order of the keys.
    """
    return hashlib.sha256(_to_json(document, sort_keys=True).encode()).hexdigest()


def to_document(model: Model) -> dict[str, Any]:
    record = model.record
    return {
        "format": FORMAT,
        "version": VERSION,
        "task": record and record.task,
        "objective": model.objective,
        "objective_setting": model.objective_setting,
        "link": model.link.name,
        "base_score": _to_list(model.base_score),
        "best_iteration": model.best_iteration,
        "classes": None if model.classes is None else class_labels.to_document(model.classes),
        "params": record and deepcopy(record.params),
        **column_entries.to_document(model.schema),
        "progress": record and _progress_to_document(record, model.n_rounds),
        "trees": [_tree_to_document(tree) for tree in model.trees],
    }


def _progress_to_document(record: FitRecord, n_rounds: int) -> dict[str, Any]:
    metrics = {
        name: {metric: _to_list(np.array(values)) for metric, values in by_metric.items()}
        for name, by_metric in first_values(record.history, n_rounds).items()
    }
    return {"learning_rate": record.last_rate, "data_digest": record.digest, "metrics": metrics}


def _tree_to_document(tree: Tree) -> dict[str, Any]:
    return {name: _to_list(getattr(tree, name)) for name in NODE_DTYPES} | {
        "categories": [
            {"node": int(node), "left": codes.tolist()}
            for node, codes in sorted(tree.categories.items())
        ]
    }


def _to_list(array: np.ndarray) -> list[Any]:
    """An array as JSON values. JSON has no infinity or NaN, so these become strings."""
    if np.isfinite(array).all():
        return array.tolist()
    return [number if math.isfinite(number) else repr(number) for number in array.tolist()]


def from_document(document: Any) -> Model:
    """Undo `to_document`, or raise ValueError."""
    _check_header(document)
    try:
        if document["version"] == 1:
            document = format_1.upgrade(document)
        classes, best_iteration = document["classes"], document["best_iteration"]
        require(best_iteration is None or type(best_iteration) is int, "a round is no integer")
        require(document["link"] in list(LINKS), f"the link {document['link']!r} is unknown")
        model = Model(
            schema=column_entries.from_document(document),
            objective=document["objective"],
            objective_setting=document["objective_setting"],
            link=LINKS[document["link"]],
            base_score=_from_list(document, "base_score", np.float64),
            classes=None if classes is None else class_labels.from_document(classes),
            trees=[_tree_from_document(tree) for tree in document["trees"]],
            best_iteration=best_iteration,
            record=None if document["params"] is None else _record_from_document(document),
        )
        _check_model(model)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"The model is damaged: {cause.removesuffix('.')}.") from error
    return model


def _check_header(document: Any) -> None:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("It is not a gpugbm model.")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"The model is damaged: its format version is {version!r}.")
    if version > VERSION:
        raise ValueError(
            f"The model has format version {version}, and this gpugbm reads up to {VERSION}. "
            "Upgrade gpugbm."
        )


def _record_from_document(document: dict[str, Any]) -> FitRecord:
    task, params, progress = document["task"], document["params"], document["progress"]
    digest, rate = progress["data_digest"], progress["learning_rate"]
    require(isinstance(task, str) and isinstance(params, dict), "the parameters are malformed")
    require(digest is None or isinstance(digest, str), "the data's digest is not text")
    require(rate is None or (_is_number(rate) and rate > 0), "the learning rate is not positive")
    history = {
        name: {metric: _from_list(by_metric, metric, np.float64).tolist() for metric in by_metric}
        for name, by_metric in progress["metrics"].items()
    }
    return FitRecord(task, params, digest, history, rate)


def _tree_from_document(document: dict[str, Any]) -> Tree:
    splits = document["categories"]
    return Tree(
        **{name: _from_list(document, name, dtype) for name, dtype in NODE_DTYPES.items()},
        categories={split["node"]: _from_list(split, "left", np.int32) for split in splits},
    )


def _from_list(document: dict[str, Any], name: str, dtype: type) -> np.ndarray:
    """Read `document[name]` as an array, refusing values that NumPy would silently convert."""
    items, kind = document[name], np.dtype(dtype).kind
    require(isinstance(items, list), f"{name!r} is not a list")
    types = set(map(type, items))
    if kind == "f" and str in types:
        items = [float(item) if item in _NOT_IN_JSON else item for item in items]
        types = set(map(type, items))
    require(types <= _JSON_TYPES[kind], f"{name!r} holds a value of the wrong type")
    return np.array(items, dtype)


def _check_model(model: Model) -> None:
    require(isinstance(model.objective, str), "the objective is not a name")
    require(_is_setting(model.objective_setting), "the objective's setting is malformed")
    require(model.n_outputs > 0, "it has no outputs")
    require(len(model.trees) % model.n_outputs == 0, "the last round lacks trees")
    if model.best_iteration is not None:
        require(0 <= model.best_iteration < model.n_rounds, "the best round does not exist")
    if model.classes is not None:  # There is an output for each class, or one for two classes.
        require(
            len(model.classes) in (model.n_outputs, max(model.n_outputs, 2)),
            "the classes do not match the outputs",
        )
    for by_metric in model.record.history.values() if model.record else ():
        lengths = set(map(len, by_metric.values()))
        require(lengths <= {model.n_rounds}, "a metric lacks a value for each round")
    for index, tree in enumerate(model.trees):
        try:
            _check_tree(tree, model.schema)
        except ValueError as error:
            raise ValueError(f"in tree {index}, {error}") from None


def _is_setting(setting: Any) -> bool:
    """Whether it is None, a number, a list of numbers, or a dict of numbers and names."""
    if isinstance(setting, dict):
        return all(isinstance(value, str) or _is_number(value) for value in setting.values())
    if isinstance(setting, list):
        return all(map(_is_number, setting))
    return setting is None or _is_number(setting)


def _is_number(value: Any) -> bool:
    return type(value) in _JSON_TYPES["f"] and math.isfinite(value)


def _check_tree(tree: Tree, schema: Schema) -> None:
    """Raise ValueError unless every walk ends at a leaf, and every index is within its array."""
    n_nodes = len(tree.feature)
    require(
        all(len(getattr(tree, name)) == n_nodes for name in NODE_DTYPES),
        "the lists differ in length",
    )
    # In breadth-first order, split number k has the left child 2k + 1. It must also come after the
    # split itself, or a walk could go round in a circle.
    splits = np.flatnonzero(tree.feature != LEAF)
    breadth_first = np.full(n_nodes, LEAF)
    breadth_first[splits] = 2 * np.arange(len(splits)) + 1
    require(
        n_nodes == 2 * len(splits) + 1
        and np.array_equal(tree.left, breadth_first)
        and (tree.left[splits] > splits).all(),
        "the nodes do not form a tree in breadth-first order",
    )
    features = tree.feature[splits]
    require(((features >= 0) & (features < schema.n_features)).all(), "a split has no column")
    require(not np.isnan(tree.threshold).any(), "a threshold is not a number")
    require((tree.count >= 0).all() and not (tree.cover < 0).any(), "a node's size is negative")
    for node, codes in tree.categories.items():
        require(type(node) is int and 0 <= node < n_nodes, "categories belong to no node")
        n_categories = len(schema.categories.get(int(tree.feature[node]), ()))
        require(n_categories > 0, "categories belong to a node that cannot have any")
        # -1 < first code < ... < last code < n_categories
        require(
            (np.diff(codes.astype(np.int64), prepend=-1, append=n_categories) > 0).all(),
            "a split's categories are not ascending codes of its column",
        )
