"""A model as an ONNX graph: raw columns -> codes -> the trees' sum -> the link -> the outputs.

The outputs have the names and shapes that skl2onnx and onnxmltools give theirs.
"""

import json
from typing import TYPE_CHECKING

import numpy as np

import gpugbm
from gpugbm.data.arrays import FLOAT64
from gpugbm.export import onnx_inputs, onnx_trees
from gpugbm.export.onnx_graph import TEXT, Graph, is_utf8
from gpugbm.limits import check_limit
from gpugbm.model import scalars
from gpugbm.model.model import Model
from gpugbm.notices import warn
from gpugbm.objectives.links import IDENTITY, LOG, LOGIT, MULTINOMIAL_LOGIT, SORTED

if TYPE_CHECKING:
    import onnx

# Protobuf's limit on a message, less room for the class labels and the few other operators.
_MAX_BYTES = 2**31 - 2**24
_LINK_OPERATORS = {IDENTITY: "Identity", LOG: "Exp", LOGIT: "Sigmoid", MULTINOMIAL_LOGIT: "Softmax"}


def to_onnx(model: Model, matrix: bool) -> "onnx.ModelProto":
    """Export the rounds that predictions use. `Booster.to_onnx` documents the rest."""
    graph = Graph(reserved=() if matrix else model.schema.names or ())
    inputs = onnx_inputs.InputColumns(graph, model.schema, matrix)
    trees = onnx_trees.trees_with_splits(model)
    check_limit(
        onnx_trees.max_bytes(trees) + inputs.max_bytes(),
        _MAX_BYTES,
        "bytes, which the ONNX model could take,",
        "An ONNX file holds 2 GB of trees, and each split lists its categories in full. Export "
        "fewer rounds, as in booster[:n].to_onnx(), or train on fewer categories.",
    )
    features, columns = inputs.encode(onnx_trees.split_columns(trees))
    attributes = onnx_trees.ensemble_attributes(trees, model.n_outputs, columns)
    sums = graph.apply("TreeEnsemble", features, **attributes)
    scores = graph.apply("Add", sums, _initial_scores(graph, model))
    predictions = _apply_link(graph, model, scores)

    metadata = {
        "fingerprint": model.fingerprint,
        "objective": model.objective,
        "columns": json.dumps(list(inputs.describe())),
    }
    if model.classes is None:
        graph.add_output("variable", predictions, FLOAT64, model.n_outputs)
    else:
        labels = _labels_as_tensor(model.classes)
        _add_class_outputs(graph, model, labels, scores, predictions)
        metadata["classes"] = json.dumps(labels.tolist())

    exported = graph.model
    exported.producer_name, exported.producer_version = "gpugbm", gpugbm.__version__
    for key, value in metadata.items():
        exported.metadata_props.add(key=key, value=value)
    for text in inputs.warnings(columns):
        warn(text)
    return exported


def _initial_scores(graph: Graph, model: Model) -> str:
    """The base score, or the input that replaces it."""
    inputs = model.schema.inputs
    # Release 0.1.0 did not record a margin, but left the base score zero if there was one.
    may_have_margin = inputs.has_margin if inputs else not model.base_score.any()
    if not may_have_margin:
        return graph.constant(model.base_score, FLOAT64)
    name = graph.add_input(graph.new_name("base_margin"), FLOAT64, model.n_outputs)
    return name if inputs else graph.constant([model.base_score], FLOAT64, name)


def _apply_link(graph: Graph, model: Model, scores: str) -> str:
    if model.link != SORTED:
        return graph.apply(_LINK_OPERATORS[model.link], scores)
    # TopK crashes ONNX Runtime 1.24 if there are no rows, so it is given one more than there are.
    extra_row = graph.constant(np.zeros((1, model.n_outputs)), FLOAT64)
    padded = graph.apply("Concat", scores, extra_row, axis=0)
    width, start, stop = (graph.constant([n], np.int64) for n in (model.n_outputs, 0, -1))
    ascending = graph.apply("TopK", padded, width, n_results=2, largest=0)
    return graph.apply("Slice", ascending, start, stop)


def _add_class_outputs(
    graph: Graph, model: Model, labels: np.ndarray, scores: str, probabilities: str
) -> None:
    """Labels are chosen by the raw scores, which still differ where probabilities round to 1."""
    if model.link == MULTINOMIAL_LOGIT:
        codes = graph.apply("ArgMax", scores, axis=1, keepdims=1)
    else:
        is_likely = graph.apply("Greater", scores, graph.constant(0, FLOAT64))
        codes = graph.apply("Cast", is_likely, to=np.dtype(np.int64))
    if model.is_multilabel:
        graph.add_output("label", codes, np.int64, model.n_outputs)
    else:
        codes = graph.apply("Squeeze", codes, graph.constant([1], np.int64))
        chosen = graph.apply("Gather", graph.constant(labels, labels.dtype), codes)
        graph.add_output("label", chosen, labels.dtype)
    if model.n_outputs == 1:
        first = graph.apply("Sub", graph.constant(1, FLOAT64), probabilities)
        probabilities = graph.apply("Concat", first, probabilities, axis=1)
    graph.add_output("probabilities", probabilities, FLOAT64, len(labels))


def _labels_as_tensor(classes: np.ndarray) -> np.ndarray:
    """The labels as text, bool, int64 or float64, whichever container held them."""
    labels = list(classes if classes.dtype.kind in "Mm" else map(scalars.to_builtin, classes))
    if all(isinstance(label, str) and is_utf8(label) for label in labels):
        return np.array(labels, TEXT)
    if all(isinstance(label, int | float) for label in labels):
        numbers = np.array(labels)
        if numbers.dtype.kind in "biuf" and numbers.tolist() == labels:
            return numbers
    raise ValueError(
        f"ONNX cannot express the class labels, such as {labels[-1]!r}. Train on labels that are "
        "UTF-8 text, booleans, floats or integers within int64."
    )
