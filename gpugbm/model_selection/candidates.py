"""The candidates of a search: the user's grid or the built-in ones, each with its estimator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sklearn.model_selection import ParameterGrid

from gpugbm.callbacks.value_digest import digest_of
from gpugbm.estimators import GBM
from gpugbm.metrics import resolve_metrics
from gpugbm.metrics.base import MetricSpec
from gpugbm.model_selection.cross_validation import clone_with_callbacks
from gpugbm.notices import warn
from gpugbm.objectives import resolve_objective
from gpugbm.params import Params

# The folds' mean gains from trees that differ, so every candidate samples rows and columns. Most
# end long before the limit on rounds. `bench/league.py` measures the result.
_SHARED = {"n_estimators": 1000, "subsample": 0.8, "colsample_bynode": 0.6}
# Each candidate comes with the rows that a table must have for it to be tried.
_BUILT_IN: tuple[tuple[dict[str, Any], int], ...] = (
    # For interactions and rare classes. It needs the fewest rounds, so it sets the pace.
    ({"max_depth": 6, "reg_lambda": 0.3}, 0),
    # For noisy targets, and for effects that add up.
    ({"max_depth": 3, "reg_lambda": 3.0, "colsample_bynode": 0.5, "learning_rate": 0.15}, 0),
    # For fine detail, which only many rows can show.
    ({"max_depth": 10, "reg_lambda": 10.0, "min_child_weight": 10.0}, 50_000),
)
# Parameters that act together. A user who has set one has decided for its whole group.
_GROUPS = (
    {"max_depth", "max_leaves", "grow_policy"},
    {"colsample_bytree", "colsample_bylevel", "colsample_bynode"},
)


@dataclass(frozen=True, eq=False)
class Candidate:
    changes: dict[str, Any]  # to the parameters of the user's estimator
    estimator: GBM  # an unfitted clone with those changes
    params: Params  # the estimator's, checked
    min_rows: int  # A smaller table does not try it.

    @property
    def metrics(self) -> dict[str, MetricSpec]:
        """The last one decides."""
        return resolve_metrics(self.params, resolve_objective(self.params))


def list_candidates(estimator: GBM, param_grid: Any) -> list[Candidate]:
    """In the order in which they run. Raises if a parameter is wrong, or their metrics differ."""
    if param_grid is None:
        grid = _built_in_for(estimator)
    else:
        grid = [(changes, 0) for changes in ParameterGrid(param_grid)]
    candidates = []
    for changes, min_rows in grid:
        with naming_candidate(changes):
            changed = clone_with_callbacks(estimator).set_params(**changes)
            # Checking draws a seed from a generator, so it is done on a copy.
            params = clone_with_callbacks(changed)._check_params()
        candidates.append(Candidate(changes, changed, params, min_rows))
    if not candidates:
        raise ValueError("param_grid has no candidate. None gives the built-in ones.")
    _check_same_metrics(candidates)
    _warn_of_a_stand_in_metric(candidates)
    return candidates


@contextmanager
def naming_candidate(changes: dict[str, Any]) -> Iterator[None]:
    """Add a note to any error, which says whose it is."""
    try:
        yield
    except Exception as error:
        error.add_note(f"The search was at the candidate {changes}.")
        raise


def _built_in_for(estimator: GBM) -> list[tuple[dict[str, Any], int]]:
    """The built-in candidates, without what the user has set, and then without repeats."""
    tuned = set(_SHARED).union(*(own for own, _ in _BUILT_IN), *_GROUPS)
    fixed = {name for name in tuned if getattr(estimator, name) != getattr(GBM, name)}
    fixed = fixed.union(*(group for group in _GROUPS if group & fixed))
    grid: list[tuple[dict[str, Any], int]] = []
    for own, min_rows in _BUILT_IN:
        changes = {name: value for name, value in (_SHARED | own).items() if name not in fixed}
        if all(changes != earlier for earlier, _ in grid):
            grid.append((changes, min_rows))
    return grid


def _check_same_metrics(candidates: Sequence[Candidate]) -> None:
    """A name is not enough: "quantile", for one, takes its level from the objective."""
    first, *others = candidates
    expected = first.metrics
    for other in others:
        metrics = other.metrics
        if digest_of([*metrics.items()]) != digest_of([*expected.items()]):
            names = "with two settings" if [*metrics] == [*expected] else f"and {[*metrics]}"
            raise ValueError(
                f"The candidates {first.changes} and {other.changes} cannot be compared, as they "
                f"are measured by different metrics, {[*expected]} {names}. Give the "
                "estimator one eval_metric that does not depend on the objective's setting."
            )


def _warn_of_a_stand_in_metric(candidates: Sequence[Candidate]) -> None:
    for params in (candidate.params for candidate in candidates):
        objective = resolve_objective(params)
        if params.eval_metric is None and not objective.has_own_metric:
            metric = objective.default_metric
            warn(
                f"The search judges by {metric!r}, as a custom objective has no metric of its own. "
                f"Pass your loss as eval_metric=Metric(function), or eval_metric={metric!r} if you "
                "mean it."
            )
            return
