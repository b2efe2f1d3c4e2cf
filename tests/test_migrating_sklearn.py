"""Follows the part of docs/migrating.md on HistGradientBoosting, and holds the hints to it."""
# ruff: noqa: C408  (Configurations read best as keywords.)

import inspect
import itertools
import re

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import get_scorer

from gpugbm import Dataset, GBMClassifier, GBMRegressor, cv
from gpugbm.callbacks.progress_bar import wants_bar
from gpugbm.estimators import hints
from tests.test_migrating import (
    OUR_NAMES,
    SIGNAL,
    TARGETS,
    X,
    evaluate,
    hint,
    predictions,
    section,
    spans,
    table,
)

HEADING = "HistGradientBoosting"
(_, DEFAULTS), *ROWS = table(HEADING)
TRANSLATIONS = {pattern: ours for theirs, ours in ROWS for pattern in spans(theirs)}
SAME_NAMES = spans(re.search(r"had set\.(.*?)keep their", section(HEADING), re.DOTALL)[1])
DOUBLED = spans(re.search(r"classes, double(.*?)\*\*", section(HEADING), re.DOTALL)[1])


def port(estimator, given, is_doubled):
    ours = estimator(n_jobs=1).get_params() | evaluate(DEFAULTS)
    if given.get("loss") in ("poisson", "gamma"):
        ours |= evaluate(re.search("`max_delta_step=.*?`", section(HEADING))[0])
    for name, value in given.items():
        same = f"`{name}=x`" if name in SAME_NAMES else None
        cell = TRANSLATIONS.get(f'{name}="{value}"') or TRANSLATIONS.get(f"{name}=x", same)
        ours |= evaluate(cell, x=value, X=X, itertools=itertools)
    return estimator(**ours | {name: 2 * ours[name] for name in DOUBLED if is_doubled})


@pytest.mark.parametrize(
    ("target", "given"),
    [
        ("number", dict(categorical_features="from_dtype")),
        ("number", dict(max_leaf_nodes=None, min_samples_leaf=8, l2_regularization=5)),
        ("number", dict(max_depth=3, learning_rate=0.5, max_bins=8)),
        ("number", dict(monotonic_cst=[-1, 1, 0, 0], max_leaf_nodes=2)),
        ("number", dict(interaction_cst=[{2, 3}])),
        ("number", dict(interaction_cst=[{0, 2}, {1, 3}])),
        ("number", dict(interaction_cst="pairwise")),
        ("number", dict(interaction_cst="no_interactions")),
        ("amount", dict(loss="gamma", l2_regularization=3)),
        ("count", dict(loss="poisson", l2_regularization=3, max_leaf_nodes=6)),
        ("binary", dict(class_weight={0: 1, 1: 3}, l2_regularization=3, max_leaf_nodes=6)),
        ("classes", dict(l2_regularization=3, max_leaf_nodes=6)),
    ],
    ids=str,
)
def test_with_equal_bins_a_port_predicts_as_they_do(target, given):
    y, given = TARGETS[target], given | {"max_iter": 5}
    ours, theirs = GBMRegressor, HistGradientBoostingRegressor
    if target in ("binary", "classes"):
        ours, theirs = GBMClassifier, HistGradientBoostingClassifier
    found = predictions(port(ours, given, target in ("count", "classes")).fit(X, y), X)
    # The tolerance is for our rounding of gradients to integers.
    np.testing.assert_allclose(found, predictions(theirs(**given).fit(X, y), X), 1e-4, 1e-5)


def test_the_guide_has_each_of_their_parameters():
    listed = {pattern.partition("=")[0] for pattern in TRANSLATIONS}.union(SAME_NAMES)
    for theirs in (HistGradientBoostingRegressor, HistGradientBoostingClassifier):
        assert set(inspect.signature(theirs).parameters) <= listed
    assert set(SAME_NAMES) <= OUR_NAMES


def test_the_hint_is_the_guides_row():
    for pattern, cell in TRANSLATIONS.items():
        [spelled] = spans(cell)
        if pattern.endswith('"'):  # Only the value is theirs.
            name, _, advice = spelled.partition("=")
            message = hint(**{name: pattern.split('"')[1]})
        else:
            advice = re.sub(r"^(\w+)=x$", r"\1", spelled)
            message = hint(**{pattern.partition("=")[0]: 1})
        assert f"use {advice}." in message


def test_a_scorers_name_leads_to_the_same_metric():
    y = 1 + TARGETS["amount"]
    for advice, names in hints.RENAMED_VALUES["eval_metric"].items():
        for name in re.findall(r"neg_\w*mean\w+", names):
            ours = advice.split("'")[1]
            assert f'use "{ours}"' in hint(eval_metric=name)
            model = GBMRegressor(objective="gamma", n_estimators=2, eval_metric=ours)
            *_, value = model.fit(X, y, eval_set=[(X, y)]).evals_result_["validation_0"][ours]
            assert value == pytest.approx(-get_scorer(name)(model, X, y), rel=1e-5), name


def test_verbose_takes_their_levels():
    assert [wants_bar(level) for level in (0, 1, 2, np.int64(10))] == [False, True, True, True]


ITERATORS = [
    ("interaction_constraints", lambda wrap: wrap(itertools.combinations(range(4), 2))),
    ("interaction_constraints", lambda wrap: [wrap([0, 1]), wrap([2, 3])]),
    ("monotone_constraints", lambda wrap: wrap([0, 0, 1, 0])),
    ("categorical_features", lambda wrap: wrap([2])),
]


@pytest.mark.parametrize(("name", "make"), ITERATORS)
def test_an_iterator_of_columns_is_as_good_as_a_list(name, make):
    expected, found = (
        GBMRegressor(n_estimators=3, **{name: make(wrap)}).fit(X, SIGNAL).booster_
        for wrap in (list, iter)
    )
    assert (found.fingerprint, found.params) == (expected.fingerprint, expected.params)
    assert found.fingerprint != GBMRegressor(n_estimators=3).fit(X, SIGNAL).booster_.fingerprint


def test_a_dataset_and_cv_take_iterators_too():
    def cross_validate(wrap):
        model = GBMRegressor(n_estimators=3, interaction_constraints=wrap([[0, 1]]))
        with Dataset(X, SIGNAL, categorical_features=wrap([2])) as data:
            booster = cv(model, data, folds=2).estimator.booster_
        return booster.fingerprint, booster.params

    assert cross_validate(iter) == cross_validate(list)


def test_an_iterator_that_is_used_up_gives_a_warning():
    model = GBMRegressor(n_estimators=1, interaction_constraints=iter([[0, 1]])).fit(X, SIGNAL)
    with pytest.warns(UserWarning, match="interaction_constraints.*no items.*pass a list"):
        model.fit(X, SIGNAL)
