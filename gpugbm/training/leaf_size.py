"""Decides whether `min_samples_leaf` needs row counts, which double the work of a histogram."""

from dataclasses import replace

from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives import resolve_objective
from gpugbm.params import Params


def simplify_leaf_size(params: Params, info: MetaInfo) -> Params:
    """Parameters that grow the same trees, with a `min_samples_leaf` only if rows need counting.

    They do not if each has a hessian of one, since `min_child_weight` then is a number of rows.
    """
    if params.min_samples_leaf is None:
        return params
    least = min(params.min_samples_leaf, info.n_global_rows)  # which forbids every split too
    if least <= 1:  # A child has a positive hessian in any case, and so a row.
        return replace(params, min_samples_leaf=None)
    if info.weight is None and resolve_objective(params, info.n_classes).has_unit_hessian:
        weight = max(params.min_child_weight, float(least))
        return replace(params, min_samples_leaf=None, min_child_weight=weight)
    return replace(params, min_samples_leaf=least)


def count_halves(params: Params) -> int:
    """Two if a histogram has row counts, under the parameters from `simplify_leaf_size`."""
    return 1 if params.min_samples_leaf is None else 2
