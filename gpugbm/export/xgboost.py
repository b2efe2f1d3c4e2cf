"""Hands a model to XGBoost, and warns of each way in which XGBoost could predict differently."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gpugbm.data.schema import Schema
from gpugbm.export import ubjson
from gpugbm.export.xgboost_categories import can_be_own_codes, in_code_order, is_storable, is_text
from gpugbm.export.xgboost_document import FORMAT_VERSION, to_document, to_float32
from gpugbm.model.model import Model
from gpugbm.model.tree import Tree, thresholds_by_feature
from gpugbm.notices import warn
from gpugbm.objectives.links import LOGIT, SORTED

if TYPE_CHECKING:
    import xgboost

_SORTS_QUANTILES = [3, 4]  # XGBoost 3.2 loads such a model too, but lets its predictions cross.
_MAX_EXACT_FLOAT32_INTEGER = 2**24  # Above it, float32 skips whole numbers.
# XGBoost clips a probability at 1e-6, and float32 blurs the log-odds of one above 0.9999.
_MIN_LOG_ODDS, _MAX_LOG_ODDS = -13.8, 9.2
_CODE_HINT = (
    "A value's code is its position in its column's list in the model's attr('categories')."
)
_REFUSED_IN_NAMES = re.compile(r"[][<\0\ud800-\udfff]")


def to_xgboost(model: Model, category_codes: bool) -> "xgboost.Booster":
    """Export the rounds that predictions use. `Booster.to_xgboost` documents the argument."""
    import xgboost

    version = list(map(int, xgboost.__version__.split(".")[:2]))
    if version < FORMAT_VERSION[:2]:
        raise ImportError(f"to_xgboost needs XGBoost 3.1 or later, not {xgboost.__version__}.")
    if model.link == SORTED and version < _SORTS_QUANTILES:
        raise ImportError(
            f"to_xgboost needs XGBoost 3.4 or later for {model.objective_text}, as "
            f"{xgboost.__version__} may not sort the predictions of several quantiles. Upgrade it, "
            "or train a model for each level."
        )
    model = model.with_orders_as_sets()  # XGBoost finds a category's code only for such a split.
    for text in _warnings(model, category_codes):
        warn(text)
    seen, names = model.schema.categories, model.schema.names
    # Whether XGBoost is to match a frame's categories by value. It does so for all columns or none.
    by_value = not category_codes and all(map(is_storable, seen.values()))
    categories = {
        column: in_code_order(values) if by_value else values for column, values in seen.items()
    }
    exported = xgboost.Booster(model_file=ubjson.dumps(to_document(model, categories, by_value)))
    if names and not any(map(_REFUSED_IN_NAMES.search, names)):
        exported.feature_names = list(names)
    if categories:
        exported.set_attr(categories=json.dumps(categories))
    return exported


def _warnings(model: Model, category_codes: bool) -> Iterator[str]:
    schema = model.schema
    names = schema.names or range(schema.n_features)
    if coarse := [names[column] for column in _coarse_columns(model.used_trees)]:
        yield (
            "XGBoost rounds values and thresholds to float32, which is too coarse for the columns "
            f"{coarse}: rows just below a threshold can go the other way. Shift or rescale these "
            "columns before training."
        )
    scores = model.base_score.tolist()
    if model.link == LOGIT and not all(_MIN_LOG_ODDS < score < _MAX_LOG_ODDS for score in scores):
        margin = scores[0] if len(scores) == 1 else scores
        yield (
            "XGBoost holds the base score as a float32 probability, and this one is too near 0 or "
            f"1: its raw scores will be off unless you give each row base_margin={margin}."
        )
    if refused := list(filter(_REFUSED_IN_NAMES.search, schema.names or ())):
        yield (
            f"XGBoost refuses the column names {refused}, so the exported model has no names. Give "
            "it an array with the columns in their training order."
        )
    if not category_codes:
        yield from _category_warnings(schema)


def _category_warnings(schema: Schema) -> Iterator[str]:
    names = schema.names or range(schema.n_features)
    categories = {names[column]: values for column, values in schema.categories.items()}
    if unstorable := [name for name, values in categories.items() if not is_storable(values)]:
        yield (
            f"XGBoost cannot store the categories of the columns {unstorable}, so the exported "
            "model reads every categorical column as codes, as with category_codes=True. "
            f"{_CODE_HINT}"
        )
        return
    texts = {name: values for name, values in categories.items() if is_text(values)}
    if not_ascii := [name for name, values in texts.items() if not all(map(str.isascii, values))]:
        yield (
            f"The columns {not_ascii} have categories beyond ASCII, which XGBoost misreads in a "
            "pandas frame. Give it a Polars frame, or codes."
        )
    integers = [name for name in categories if name not in texts]
    misread = [name for name in integers if not can_be_own_codes(categories[name])]
    # A model does not record whether its training frame held these as numbers or as categoricals.
    if misread or (integers and schema.names):
        in_arrays = (
            f"It would take plain numbers in {misread} for codes, and predict wrongly. {_CODE_HINT}"
            if misread
            else "An array can hold the numbers themselves."
        )
        yield (
            f"The columns {integers} have integers as categories. In a frame, give them to XGBoost "
            f"as categoricals of int64, by astype('category'). {in_arrays}"
        )


def _coarse_columns(trees: Sequence[Tree]) -> list[int]:
    """The columns whose thresholds are too fine for float32.

    Rounding either merges one of them with another or with zero, or one is so large that float32 no
    longer tells the whole numbers near it apart.
    """
    finite = {
        column: {0.0, *filter(math.isfinite, values)}
        for column, values in thresholds_by_feature(trees).items()
    }
    return [
        column
        for column, values in finite.items()
        if max(map(abs, values)) > _MAX_EXACT_FLOAT32_INTEGER
        or len(np.unique(to_float32(list(values)))) < len(values)
    ]
