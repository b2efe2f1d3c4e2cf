"""SHAP values as a `shap.Explanation`, with the rows in the two forms that shap's plots read.

`data` is all floats, which place and colour the points. `display_data` has what is printed. The
plots take a column for categories if its entries there are strings, and give each a tick.
"""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpugbm.booster import booster_of, model_of
from gpugbm.data.arrays import EXACT_INTEGERS
from gpugbm.data.blocks import ALL, BLOCK_CELLS
from gpugbm.data.columns.base import MISSING, Column
from gpugbm.data.dict_rows import open_rows
from gpugbm.data.schema import Category, Schema
from gpugbm.data.tables.read import read_table
from gpugbm.estimators.prediction import contribution_names, output_names
from gpugbm.model.model import Model
from gpugbm_kernels.device import to_host

if TYPE_CHECKING:
    import shap

_MISSING_LABEL = "(missing)"
_YEAR_SECONDS = 365.2425 * 86_400


def explain(
    model: Any, X: Any, *, base_margin: Any = None, iteration_range: tuple[int, int] | None = None
) -> "shap.Explanation":
    """Explain some rows' raw scores, in the form that the `shap` package plots.

    Parameters
    ----------
    model : Booster, fitted estimator or fitted GBMSearchCV
    X, base_margin, iteration_range
        As in `predict`, but `X` must be in memory.

    Returns
    -------
    shap.Explanation of shape (n_rows, n_features) or (n_rows, n_features, n_outputs)
        On the host, with the columns in the training data's order. `display_data` has the labels
        of text categories, and `data` numbers them.
    """
    try:
        import shap
    except ImportError as error:
        error.add_note("explain needs gpugbm's shap extra: pip install '.[shap]' in its source")
        raise
    model = getattr(model, "best_estimator_", model)
    trained = model_of(booster_of(model))
    if hasattr(type(X), "__dask_graph__"):
        raise TypeError(
            "An Explanation is held in memory, so X cannot be a Dask collection. Pass some of its "
            "rows, such as X.sample(frac=0.01).compute(), or use predict_contributions for all."
        )
    options = {"base_margin": base_margin, "iteration_range": iteration_range}
    # shap has the outputs last: [row, feature + 1, output].
    values = np.moveaxis(to_host(model.predict_contributions(X, **options)), -1, 1)
    *names, _ = contribution_names(trained)
    data, display_data = _read_rows(X, trained.schema, names)
    return shap.Explanation(
        values[:, :-1],
        base_values=values[:, -1],
        data=data,
        display_data=display_data,
        feature_names=[_as_plain_text(name) for name in names],
        output_names=_name_outputs(model, trained) if trained.n_outputs > 1 else None,
    )


def _name_outputs(estimator: Any, model: Model) -> list[str]:
    """The classes, the levels of quantiles, or the names of the columns of `y` if it had any."""
    if isinstance(model.objective_setting, list):
        return list(map(str, model.objective_setting))
    targets = vars(estimator).get("_target_names", [])
    return targets if len(targets) == model.n_outputs else list(output_names(model))


def _read_rows(
    X: Any, schema: Schema, names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray | None]:
    """`data`, and `display_data` unless it would be the same: [row, feature] each."""
    adapter = open_rows(X, schema)
    table, positions = read_table(adapter, schema), schema.match_columns(adapter).tolist()
    data = np.empty((table.n_rows, schema.n_features))
    for rows in table.row_blocks(BLOCK_CELLS):
        data[rows] = to_host(table.dense(rows, ALL))
    shown = {}
    # The table has codes for categories, and none for those that training did not see.
    for column in schema.codes:
        given = adapter.column(positions[column])
        values, index = _distinct_values(given)
        # Long ids are shown as text is, since `data` would round them together.
        if any(isinstance(one, str) or abs(one) >= EXACT_INTEGERS for one in schema.codes[column]):
            labels = [_MISSING_LABEL if value is None else str(value) for value in values]
            texts = [_as_plain_text(label, beside=names[column]) for label in labels]
            shown[column] = np.array(texts, object)[index]
            orders = [schema.orders.get(column, ()), *(given.read_orders or list)()]
            order = chain(*orders, schema.codes[column])
            data[:, column] = _number_categories(values, order)[index]
        else:
            data[:, column] = np.array(values, np.float64)[index]
    for column, kind in schema.kinds.items():
        if kind == "datetime":
            has_zone = bool(schema.inputs and schema.inputs.has_zone.get(column))
            texts = _format_datetimes(data[:, column], has_zone)
            data[:, column] = 1970 + data[:, column] / _YEAR_SECONDS  # An axis then reads as years.
            shown[column] = _Time.array(data[:, column], texts)
        elif kind == "timedelta":
            shown[column] = _Time.array(data[:, column], _format_durations(data[:, column]))
    if not shown:
        return data, None
    display_data = data.astype(object)
    for column, entries in shown.items():
        display_data[:, column] = entries
    return data, display_data


def _distinct_values(column: Column) -> tuple[list[Category | None], np.ndarray]:
    """The values that occur, with None for a missing one, and each row's position among them."""
    codes, levels = column.factorize(ALL)
    used, index = np.unique(to_host(codes), return_inverse=True)
    values = levels.tolist()
    return [None if code == MISSING else values[code] for code in used.tolist()], index


def _number_categories(values: list[Any], order: Iterable[Category]) -> np.ndarray:
    """Number the values from 0: by their first place in `order`, then any others, and None last.

    shap's colour bar puts its labels in the wrong places if a number is left out, and an axis
    cannot have a label at NaN.
    """
    place = {value: at for at, value in enumerate(dict.fromkeys(order))}
    in_order = sorted(
        set(values), key=lambda value: (value is None, place.get(value, len(place)), value)
    )
    number_of = {value: number for number, value in enumerate(in_order)}
    return np.array([number_of[value] for value in values], np.float64)


def _as_plain_text(text: str, beside: str = "") -> str:
    """Escape the dollar signs only if Matplotlib would take the text for a formula.

    It does so if their number is even. shap prints a label alone, and also `beside` a name.
    """
    is_formula = text.count("$") % 2 == 0 or beside.count("$") % 2 == 1
    return text.replace("$", r"\$") if is_formula else text


def _format_datetimes(seconds: np.ndarray, has_zone: bool) -> list[str]:
    times = (seconds * 1e3).round().astype("datetime64[ms]")
    texts = np.datetime_as_string(times, "auto", "UTC" if has_zone else "naive", "unsafe")
    return [text.replace("T", " ") for text in texts.tolist()]


def _format_durations(seconds: np.ndarray) -> list[str]:
    sizes = np.abs(np.nan_to_num(seconds)).tolist()
    return [
        "-" * is_negative + str(timedelta(seconds=size))
        for is_negative, size in zip((seconds < 0).tolist(), sizes, strict=True)
    ]


class _Time(float):
    """A number that prints as a time. If it were a string, each row would get a tick of its own."""

    text: str

    @classmethod
    def array(cls, numbers: np.ndarray, texts: list[str]) -> np.ndarray:
        return np.fromiter(map(cls._with_text, numbers.tolist(), texts), object, len(texts))

    @classmethod
    def _with_text(cls, number: float, text: str) -> Self:
        time = cls(number)
        time.text = text if number == number else _MISSING_LABEL
        return time

    def __repr__(self) -> str:
        return self.text
