"""Prediction on one thread, beside oneDAL for batches and ONNX Runtime for single rows.

Run ``python -m bench.prediction``. The peers are `scikit-learn-intelex`, and `onnxruntime` with
`onnxmltools`; one that is not installed is left out. Both get our trees by way of XGBoost's format,
and their predictions are checked against ours. What still differs:

- The peers add in float32, and gpugbm in float64.
- The peers get dense arrays, made before the clock starts, where gpugbm gets a frame or a sparse
  matrix. ONNX Runtime's are always float32.
- Neither peer converts a split on a set of categories. So there they get the trees of a second fit,
  with the same settings, which took the categories' codes as numbers.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import gpugbm
from bench import machine, settings
from bench.generators import Dense, Sparse
from bench.trial import Record
from bench.workloads import Workload

_BATCH_CELLS = 1_500_000
_N_SINGLE_ROWS = 200  # different ones, or the processor would learn the one row's branches
Predict = Callable[[Any], Any]


@dataclass(frozen=True)
class Case:
    """A model, and the form in which its rows come."""

    workload: Workload
    dtype: type = np.float32
    missing_share: float = 0.0
    is_frame: bool = False


_BASE = Workload(name="", n_rows=50_000, n_features=28, n_rounds=100, max_depth=6)
CASES = {
    "depth 6": Case(_BASE),
    "regression": Case(replace(_BASE, n_classes=0, n_features=9, n_rounds=300)),
    "depth 8": Case(replace(_BASE, max_depth=8)),
    "depth 12": Case(replace(_BASE, n_features=13, n_rounds=50, max_depth=12)),
    "31 leaves": Case(replace(_BASE, max_depth=None, max_leaves=31)),
    "255 leaves": Case(replace(_BASE, max_depth=None, max_leaves=255)),
    "7 classes": Case(replace(_BASE, n_features=54, n_classes=7, n_rounds=20, max_depth=8)),
    "wide": Case(replace(_BASE, n_rows=5000, n_features=500)),
    "missing": Case(_BASE, missing_share=0.1),
    "float64": Case(_BASE, dtype=np.float64),
    "frame": Case(_BASE, is_frame=True),
    "categories": Case(replace(_BASE, n_features=16, categorical=(0, 2, 4, 6)), is_frame=True),
    "sparse": Case(replace(_BASE, n_rows=20_000, n_features=1000, row_entries=20)),
}


def _for_onedal(trees: Any, workload: Workload) -> Predict:
    import daal4py

    daal4py.daalinit(1)
    model = daal4py.mb.convert_model(trees)
    return model.predict_proba if workload.n_classes else model.predict


def _for_onnx(trees: Any, workload: Workload) -> Predict:
    import onnxruntime
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    inputs = [("X", FloatTensorType([None, workload.n_features]))]
    graph = convert_xgboost(trees, initial_types=inputs).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    outputs = [session.get_outputs()[-1].name]  # a classifier's first one is its labels
    return lambda X: session.run(outputs, {"X": X})[0]


def _draw(case: Case, n_rows: int) -> tuple[Any, np.ndarray]:
    workload = case.workload
    if workload.row_entries:
        return Sparse(workload.n_features, workload.row_entries, 0).rows(0, n_rows)
    source = Dense(workload.n_features, workload.n_classes, 0, categorical=workload.categorical)
    X, y = source.rows(0, n_rows)
    X[np.random.default_rng(0).random(X.shape) < case.missing_share] = np.nan
    return X.astype(case.dtype), y


def _as_frame(X: np.ndarray, categorical: Sequence[int]) -> pd.DataFrame:
    frame = pd.DataFrame(X).add_prefix("f")
    for name in frame.columns[list(categorical)]:
        frame[name] = frame[name].map("level {:.0f}".format).astype("category")
    return frame


def _fit(workload: Workload, X: Any, y: np.ndarray) -> Any:
    kind = gpugbm.GBMClassifier if workload.n_classes else gpugbm.GBMRegressor
    return kind(**settings.for_gpugbm(workload, "cpu", 1)).fit(X, y)


def _seconds_per_call(runs: dict[str, tuple[Predict, list[Any]]], repeats: int) -> dict[str, float]:
    """The median CPU time of each function over its inputs. The functions take turns."""

    def measure(predict: Predict, inputs: list[Any]) -> float:
        start = process_time()
        for X in inputs:
            predict(X)
        return (process_time() - start) / len(inputs)

    turns = [{name: measure(*run) for name, run in runs.items()} for _ in range(repeats + 1)]
    return pd.DataFrame(turns[1:]).median().to_dict()  # The first turn loads the code.


def _check(predict: Predict, X: np.ndarray, booster: gpugbm.Booster) -> None:
    """Raise unless a peer agrees with us. oneDAL may differ for a value right at a threshold."""
    expected = booster.predict(X).reshape(len(X), -1)
    predicted = predict(X).reshape(len(X), -1)[:, -expected.shape[1] :]
    if np.isclose(predicted, expected, atol=1e-4).mean() < 0.99:
        raise RuntimeError("A peer does not predict what the trees that it was given do.")


def _single_rows(X: Any) -> list[Any]:
    rows = X.iloc if isinstance(X, pd.DataFrame) else X
    return [rows[row : row + 1].copy() for row in range(min(_N_SINGLE_ROWS, X.shape[0]))]


def measure(case: Case, repeats: int, scale: float) -> Record:
    workload = replace(case.workload, n_rows=round(case.workload.n_rows * scale))
    n_rows = workload.n_rows
    numbers, y = _draw(case, n_rows + round(_BATCH_CELLS * scale) // workload.n_features)
    X = _as_frame(numbers, workload.categorical) if case.is_frame else numbers
    model = twin = _fit(workload, X[:n_rows], y[:n_rows])
    if workload.categorical:
        twin = _fit(replace(workload, categorical=()), numbers[:n_rows], y[:n_rows])
    X, numbers, trees = X[n_rows:], numbers[n_rows:], twin.booster_.to_xgboost()
    dense = numbers.toarray() if sparse.issparse(numbers) else numbers

    ours, rows = partial(model.booster_.predict, device="cpu", n_jobs=1), _single_rows(X)
    batch: dict[str, tuple[Predict, list[Any]]] = {"gpugbm": (ours, [X])}
    single = {"gpugbm": (ours, rows), "predict": (model.predict, rows)}
    if case.is_frame:
        single["dict"] = ours, X[:_N_SINGLE_ROWS].to_dict("records")
    if workload.n_classes:
        single["predict_proba"] = model.predict_proba, rows
    if find_spec("daal4py"):
        batch["onedal"] = _for_onedal(trees, workload), [dense]
        _check(batch["onedal"][0], dense, twin.booster_)
    if find_spec("onnxruntime") and find_spec("onnxmltools"):
        narrow = dense[:_N_SINGLE_ROWS].astype(np.float32)
        single["onnx"] = _for_onnx(trees, workload), _single_rows(narrow)
        _check(single["onnx"][0], narrow, twin.booster_)
    return {
        "n_trees": workload.n_trees,
        "n_rows": X.shape[0],
        "n_features": workload.n_features,
        "batch_seconds": _seconds_per_call(batch, repeats),
        "row_seconds": _seconds_per_call(single, repeats),
    }


def summarise(records: dict[str, Record]) -> pd.DataFrame:
    """A batch in milliseconds and a row in microseconds, each with the peer's time over ours."""
    batch, row = (
        pd.DataFrame({name: record[key] for name, record in records.items()}).T * unit
        for key, unit in (("batch_seconds", 1e3), ("row_seconds", 1e6))
    )
    for times, peer in ((batch, "onedal"), (row, "onnx")):
        if peer in times:
            times["speed-up"] = times[peer] / times["gpugbm"]
    return pd.concat({"batch, ms": batch, "one row, µs": row}, axis=1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.prediction", description=__doc__)
    add = parser.add_argument
    results = Path(__file__).with_name("results")
    add("-c", "--cases", nargs="+", choices=CASES, default=list(CASES))
    add("-r", "--repeats", type=int, default=7)
    add("-s", "--scale", type=float, default=1.0, help="a factor on the numbers of rows")
    add("-o", "--output", type=Path, default=results / "prediction.json")
    given = parser.parse_args(arguments)
    described = machine.describe("cpu")
    peers = {"daal4py": "daal", "onnxruntime": "onnxruntime"}
    described["versions"] |= {
        name: metadata.version(name) for module, name in peers.items() if find_spec(module)
    }
    records = {name: measure(CASES[name], given.repeats, given.scale) for name in given.cases}
    given.output.write_text(json.dumps({"machine": described, "cases": records}, indent=1) + "\n")
    print(summarise(records).round(2).to_string())


if __name__ == "__main__":
    main()
