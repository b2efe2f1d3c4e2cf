"""Accelerated failure time, and the concordance index."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from scipy import optimize, special, stats

from gpugbm import AFT, Booster, Dataset, EvalSet, GBMRegressor, GBMSearchCV, cv
from gpugbm.estimators.concordance import concordance_index
from gpugbm_kernels.cpu import CpuDevice
from gpugbm_kernels.device import to_host
from gpugbm_kernels.survival import DISTRIBUTIONS
from tests import real_data
from tests.matrix import censored

NOISE = {"normal": stats.norm, "logistic": stats.logistic, "extreme": stats.gumbel_l}
each_distribution = pytest.mark.parametrize("distribution", DISTRIBUTIONS)

rng = np.random.default_rng(0)
X = rng.integers(0, 8, (600, 3)).astype(float)
BOUNDS = censored(np.exp(3 + X[:, 0] / 3 + rng.normal(size=600) / 2))
WEIGHT = rng.integers(0, 4, 600)
SMALL = {"n_estimators": 8, "learning_rate": 0.5, "max_depth": 3, "device": "cpu"}


def make(*setting, **params):
    return GBMRegressor(objective=AFT(*setting), **SMALL | params)


def scipy_loss(distribution, scale, bounds, scores):
    """Each row's negative log likelihood, from the logs of whichever tail it lies in."""
    noise = NOISE[distribution]
    with np.errstate(all="ignore"):
        low, high = (np.log(bounds.T) - scores) / scale
        tails = noise.logsf([low, high]), noise.logcdf([high, low])
        near, far = np.where(low + high > 0, *tails)
        exact = noise.logpdf(low) - np.log(scale * bounds[:, 0])
        return -np.where(low == high, exact, near + np.log(-np.expm1(far - near)))


def terms_of(distribution, scale, bounds, scores, device=None):
    device, code = device or CpuDevice(1), DISTRIBUTIONS.index(distribution)
    bounds, scores = device.asarray(bounds.T.copy()), device.asarray(scores)
    return to_host(device.compute_aft_terms(code, scale, bounds, scores))


def on_a_grid(z):
    """Rows of every kind, with a bound at time 1, and the scores that put it at each `z`."""
    kinds = [(1, 1), (1, np.inf), (0, 1), (1, 1.01), (1, 2), (1e-9, 1)]
    return np.repeat(kinds, len(z), axis=0), -np.tile(z, len(kinds))


@each_distribution
def test_the_terms_equal_scipys_loss_and_its_differences_far_into_the_tails(distribution):
    far = np.geomspace(6, 300, 30)
    z = np.concatenate(
        [np.linspace(-6, 6, 97), -far, far / 10 if distribution == "extreme" else far]
    )
    scale, step = 0.7, 1e-3
    bounds, scores = on_a_grid(z * scale)
    loss, gradient, hessian = terms_of(distribution, scale, bounds, scores)
    below, at, above = (
        scipy_loss(distribution, scale, bounds, scores + shift) for shift in (-step, 0, step)
    )
    np.testing.assert_allclose(loss, at, rtol=1e-11, atol=1e-11)
    np.testing.assert_allclose(gradient, (above - below) / (2 * step), rtol=1e-6, atol=1e-6)

    # The hessian is the true one, unless a step would then overshoot a bound by over four scales.
    below, above = (terms_of(distribution, scale, bounds, scores + by)[1] for by in (-step, step))
    with np.errstate(divide="ignore"):
        distance = abs(scores - np.clip(scores, *np.log(bounds.T)))
    expected = np.maximum((above - below) / (2 * step), abs(gradient) / (distance + 4 * scale))
    np.testing.assert_allclose(hessian, expected, rtol=1e-5, atol=1e-6)


def test_the_normal_hazard_has_eleven_digits():
    z = np.concatenate([np.linspace(-30, 30, 6001), np.geomspace(30, 1e150, 200)])
    gradient = terms_of("normal", 1.0, np.tile([1, np.inf], (len(z), 1)), -z)[1]
    np.testing.assert_allclose(
        -gradient, np.sqrt(2 / np.pi) / special.erfcx(z / 2**0.5), rtol=1e-11
    )


@each_distribution
def test_a_narrow_interval_tends_to_an_exact_time(distribution):
    scores = np.linspace(-4, 30, 69)
    exact = terms_of(distribution, 1.0, np.ones((69, 2)), scores)
    for width in 2.0 ** -np.arange(8, 53):
        terms = terms_of(distribution, 1.0, np.tile([1, 1 + width], (69, 1)), scores)
        terms[0] += np.log(width)
        np.testing.assert_allclose(terms, exact, rtol=30 * width + 1e-13, atol=30 * width + 1e-13)


@each_distribution
def test_extreme_rows_have_finite_terms_with_the_same_bits_on_both_devices(device, distribution):
    times = [0, 5e-324, 1e-300, 1e-3, 1, 1 + 2e-16, 1.00001, 1.001, 3, 1e6, 1.7e308, np.inf]
    pairs = [(a, b) for a, b in itertools.product(times, times) if a <= b and b > 0 and a < np.inf]
    scores = [-700, -40, *rng.normal(size=20) * 3, 40, 700]
    bounds, scores = np.repeat(pairs, len(scores), axis=0), np.tile(scores, len(pairs))
    for scale in (1e-3, 0.7, 30.0):
        terms = terms_of(distribution, scale, bounds, scores, device)
        assert (
            np.isfinite(terms[0]).all() and (abs(terms[1:]) < 1e30).all() and (terms[2] > 0).all()
        )
        np.testing.assert_array_equal(terms, terms_of(distribution, scale, bounds, scores))


@each_distribution
@pytest.mark.parametrize(("scale", "offset"), [(1.0, None), (0.05, None), (0.7, -200)])
def test_it_starts_from_the_likeliest_constant(distribution, scale, offset):
    margin = None if offset is None else offset + X[:, 1] / 4
    model = make(distribution, scale, n_estimators=1, learning_rate=1e-12)
    model.fit(X, BOUNDS, WEIGHT, base_margin=margin)
    start = model.booster_.predict(X, raw=True, base_margin=margin)
    best = optimize.minimize_scalar(
        lambda shift: WEIGHT @ scipy_loss(distribution, scale, BOUNDS, start + shift),
        bounds=(-0.1, 0.1),
        options={"xatol": 1e-7},
    )
    assert abs(best.x) < 1e-5


@each_distribution
def test_a_scale_far_below_the_spread_of_the_times_is_still_fitted(distribution):
    time = np.exp(3 * X[:, 0])
    model = make(distribution, 0.05, n_estimators=60).fit(X, np.column_stack([time, time]))
    np.testing.assert_allclose(model.predict(X), time, rtol=0.02)


@each_distribution
def test_it_agrees_with_xgboost_on_real_deaths(distribution):
    (X_train, y_train), (X_test, y_test) = real_data.deaths()
    # With few values in a column, both libraries have a bin for each.
    X_train, X_test = (rows.to_numpy(float).round(1) for rows in (X_train, X_test))
    ours = GBMRegressor(objective=AFT(distribution, 1.2), max_depth=3, device="cpu")
    found = np.log(ours.fit(X_train, y_train).predict(X_test))
    params = {"objective": "survival:aft", "max_depth": 3, "eta": 0.1, "nthread": 1}
    params |= {"aft_loss_distribution": distribution, "aft_loss_distribution_scale": 1.2}
    params |= {"base_score": np.exp(ours.booster_._model.base_score[0]), "max_delta_step": 3}
    lower, upper = y_train.T
    train = xgboost.DMatrix(X_train, label_lower_bound=lower, label_upper_bound=upper)
    expected = xgboost.train(params, train, 100).inplace_predict(X_test, predict_type="margin")

    # The other two distributions have straight tails, where our hessians are larger.
    assert np.median(abs(found - expected)) < (1e-4 if distribution == "normal" else 0.06)
    losses = [scipy_loss(distribution, 1.2, y_test, one).mean() for one in (found, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert ours.score(X_test, y_test) > 0.79


def test_its_metric_is_the_mean_loss(device):
    model = make("logistic", 0.6, n_estimators=3, device=device.kind)
    model.fit(X, BOUNDS, eval_set=[EvalSet(X, BOUNDS, sample_weight=WEIGHT, name="all")])
    losses = scipy_loss("logistic", 0.6, BOUNDS, np.log(model.predict(X)))
    assert model.evals_result_["all"]["aft"][-1] == pytest.approx(
        np.average(losses, weights=WEIGHT)
    )


def test_bounds_in_any_container_give_one_model():
    expected = make().fit(X, BOUNDS, WEIGHT).booster_.fingerprint
    frame = pd.DataFrame(np.where(WEIGHT[:, None], BOUNDS, np.nan), columns=["from", "to"])
    for held in (frame.astype({"from": "Float64", "to": "double[pyarrow]"}), pl.from_pandas(frame)):
        assert make().fit(X, held, WEIGHT).booster_.fingerprint == expected
    with Dataset(X, frame, WEIGHT) as data:
        assert GBMRegressor(objective="aft", **SMALL).fit(data).booster_.fingerprint == expected
        with pytest.raises(ValueError, match="infinite"):
            GBMRegressor(**SMALL).fit(data)


@pytest.mark.filterwarnings("error")
def test_it_is_saved_continued_resumed_cross_validated_and_searched(tmp_path):
    params = {"categorical_features": [1], "monotone_constraints": {0: 1}}
    whole = make("extreme", 0.5, checkpoint_dir=tmp_path, **params).fit(X, BOUNDS, WEIGHT)
    assert "resumed" in whole.fit(X, BOUNDS, WEIGHT).report_.notes[0]
    model = make("extreme", 0.5, n_estimators=3, warm_start=True, **params).fit(X, BOUNDS, WEIGHT)
    model.booster_.save(tmp_path / "model.json")
    model.booster_ = Booster.load(tmp_path / "model.json")
    assert "AFT(distribution='extreme', scale=0.5)" in repr(model.booster_)
    model.set_params(n_estimators=8).fit(X, BOUNDS, WEIGHT)
    assert model.booster_.fingerprint == whole.booster_.fingerprint
    with pytest.raises(ValueError, match="cannot continue"):
        model.set_params(objective=AFT("normal", 0.5), n_estimators=9).fit(X, BOUNDS)

    assert concordance_index(BOUNDS, cv(make(), X, BOUNDS, 3).predictions, WEIGHT) > 0.8
    assert GBMSearchCV(make(), {"max_depth": [1, 2]}, 3).fit(X, BOUNDS).score(X, BOUNDS) > 0.8


def test_the_concordance_index_equals_a_count_of_all_pairs():
    lower = rng.integers(0, 9, 300)
    upper = np.maximum(lower + rng.choice([0, 0, 1, 3, np.inf], 300), 1)
    predicted, weight = lower + rng.integers(0, 30, 300), rng.lognormal(size=300)
    is_before = (upper[:, None] < lower) | ((upper[:, None] == lower) & (lower < upper))
    credit = (np.sign(predicted - predicted[:, None]) + 1) / 2
    expected = np.average(credit, weights=is_before * np.outer(weight, weight))
    found = concordance_index(np.column_stack([lower, upper]), predicted, weight)
    assert found == pytest.approx(expected, rel=1e-12)
    with pytest.raises(ValueError, match="No row's time is known to precede"):
        make().fit(X, BOUNDS).score(X[1::4], BOUNDS[1::4])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, 2, 3], r"y has 1 column.* AFT needs two columns"),
        ([[5, 1], [6, 0], [7, 1]], r"upper bound below its lower bound at row 0.*event flags"),
        ([[1, 1], [0, 0], [2, 2]], "event at time zero at row 1"),
        ([[1, 1], [2, 2], [-np.inf, 2]], "negative or infinite lower bound at row 2"),
        ([[1, 1], [2, 2], [np.inf, np.inf]], "negative or infinite lower bound at row 2"),
        ([[1, 1], [2, np.nan], [3, 3]], "missing or NaN at row 1"),
        ([[1, np.inf], [2, np.inf], [0, np.inf]], "None of the 3 rows .* an event"),
        ([[0, 1], [0, 2], [0, np.inf]], "None of the 3 rows .* lower bound above zero"),
    ],
)
def test_bad_bounds(y, message):
    with pytest.raises(ValueError, match=message):
        make().fit(np.eye(3), y)


def test_bad_eval_sets_folds_metrics_and_settings():
    with pytest.raises(ValueError, match=r"eval set 'validation_0'.* below its lower bound"):
        make().fit(X, BOUNDS, eval_set=[(X, BOUNDS[:, ::-1].clip(max=1e9))])
    with pytest.raises(ValueError, match=r"None of the 150 rows .* an event"):
        cv(make(), X, BOUNDS, np.isfinite(BOUNDS[:, 1]) - 1)
    for metric in ("rmse", "mae", "poisson"):
        with pytest.raises(ValueError, match=f"'{metric}' is not a metric"):
            make(eval_metric=metric).fit(X, BOUNDS, eval_set=[(X, BOUNDS)])
    with pytest.raises(ValueError, match="'aft' is not a metric"):
        GBMRegressor(objective="gamma", eval_metric="aft").fit(X, X[:, 0] + 1)
    with pytest.raises(ValueError, match="distribution must be one of 'normal', "):
        AFT("weibull")
    with pytest.raises(ValueError, match="scale must be above 0"):
        AFT(scale=0)


@pytest.mark.parametrize("dtype", [bool, int])
def test_event_flags_do_not_pass_for_lower_bounds(dtype):
    y = pd.DataFrame({"event": (X[:, 0] > 3).astype(dtype), "time": 5 + X[:, 1]})
    with pytest.raises(ValueError, match=r"looks like event flags.*np\.where"):
        make().fit(X, y)
    assert make().fit(X, y * 24).predict(X).max() > 24
