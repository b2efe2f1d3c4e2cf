"""The seam between the two stages of a fit: a binned dataset stands on its own."""

import gc
import weakref
from itertools import product

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gpugbm import Booster, GBMRegressor
from gpugbm.callbacks.monitor import Monitor
from gpugbm.collective import SingleRank
from gpugbm.data.partition import Partition
from gpugbm.data.tables import binned
from gpugbm.job import Job
from gpugbm.params import Params
from gpugbm.training.boost import boost
from gpugbm.training.dataset import raw_scores
from gpugbm.training.observer_proxy import ObserverProxy
from gpugbm.training.prepare import prepare
from gpugbm_kernels.device import to_host
from gpugbm_kernels.layout import NONE
from tests.training import awkward_columns, deal, few_valued_columns, fit, fit_on_ranks

N = 600


def prepared(data, device, **params):
    alone = SingleRank()
    job = Job(Params(**params))
    return prepare(job, [Partition(**data)], [], device, alone, ObserverProxy(None, alone))[0]


def boosted(dataset, device, monitor=None, **params):
    job, alone, monitor = Job(Params(**params)), SingleRank(), monitor or Monitor()
    boost(job, dataset, [], device, alone, ObserverProxy(monitor, alone))
    return monitor.progress.model


def frame(rng):
    X = pd.DataFrame(awkward_columns(rng, N)).add_prefix("x")
    X["town"] = rng.choice(["Oslo", "Lima", "Pune", None], N)
    X["shop"] = pd.Categorical(rng.permutation(N) % 290)  # too many for a byte
    return X


def sparse(rng):
    X = scipy.sparse.random_array((N, 400), density=0.01, rng=rng).toarray()
    X[X > 0.7] *= -1
    X[X > 0.6] = np.nan
    X[:, :7] = awkward_columns(rng, N)
    return scipy.sparse.csr_array(X)


CONTAINERS = {
    "frame": frame,
    "sparse": sparse,
    "shared bytes": lambda rng: few_valued_columns(rng, N, 70),
}


def test_a_dataset_outlives_its_data_and_serves_several_fits(device):
    def make_data():
        rng = np.random.default_rng(0)
        X, weight = awkward_columns(rng, N), rng.integers(0, 3, N).astype(float)
        return {"X": X, "y": rng.random(N), "sample_weight": weight, "base_margin": rng.random(N)}

    data = make_data()
    dataset, references = prepared(data, device), list(map(weakref.ref, data.values()))
    del data
    gc.collect()
    assert all(reference() is None for reference in references)
    for params in ({}, {"objective": "quantile", "subsample": 0.7}, {"objective": "poisson"}, {}):
        params |= {"n_estimators": 3, "max_depth": 3}
        expected = fit(make_data(), **params).fingerprint
        assert boosted(dataset, device, **params).fingerprint == expected


@pytest.mark.parametrize(
    ("name", "as_sparse"), [*product(CONTAINERS, [False]), ("frame", True), ("sparse", True)]
)
def test_trees_give_the_bins_the_scores_that_they_give_the_raw_rows(
    name, as_sparse, device, monkeypatch
):
    rng = np.random.default_rng(1)
    data = {"X": CONTAINERS[name](rng), "y": rng.normal(size=(N, 2))}
    if name == "frame":
        data["y"][:, 0] += 9 * (data["X"]["shop"].cat.codes % 2) + 5 * data["X"]["town"].isna()
    params = {"n_estimators": 8, "colsample_bynode": 0.3, "max_bin": 32}
    booster, dataset = fit(data, **params), prepared(data, device, **params)

    features = dataset.layout.features
    used = features[np.flatnonzero(booster.feature_importances())]
    assert (used["byte_column"] != NONE).any()
    is_fine, is_shared = used["fine_column"] != NONE, used["shift"] > 0
    has_entries = (used["byte_column"] == NONE) & ~is_fine
    assert {"frame": is_fine, "sparse": has_entries, "shared bytes": is_shared}[name].any()
    monkeypatch.setattr(binned, "_MOST_BLOCK_CELLS", 3000)
    monkeypatch.setattr(binned, "_SPARSE_RATIO", 0 if as_sparse else 10**6)
    scores = to_host(raw_scores(booster._model, dataset, device))
    np.testing.assert_array_equal(scores.T, booster.predict(data["X"], raw=True, device="cpu"))


@pytest.mark.parametrize("name", CONTAINERS)
def test_several_ranks_apply_trees_to_their_bins_as_one_does(name, device):
    """Over a margin, the second round starts from the first round's trees applied to the bins."""
    rng = np.random.default_rng(4)
    data = {"X": CONTAINERS[name](rng), "y": rng.normal(size=N), "base_margin": rng.random(N)}
    params = {"n_estimators": 2, "max_depth": 4, "max_bin": 32}
    by_rank = deal(data, [N - 150, 0, 150], 3)  # Rank 1 has no rows.
    on_ranks = fit_on_ranks(by_rank, [device.kind, device.kind, "cpu"], **params)
    assert on_ranks.fingerprint == fit(data, **params).fingerprint


def test_a_fit_goes_on_from_its_bins_alone(device):
    rng = np.random.default_rng(2)
    data = {"X": frame(rng), "y": rng.normal(size=N)}
    dataset, monitor = prepared(data, device), Monitor()
    assert dataset.raw_tables is None
    boosted(dataset, device, monitor, n_estimators=2, max_depth=3)
    model = boosted(dataset, device, monitor, n_estimators=4, max_depth=3)
    assert Booster(model).fingerprint == fit(data, n_estimators=4, max_depth=3).fingerprint


@pytest.mark.filterwarnings("ignore:No tree of this fit")
def test_trees_without_splits_are_applied_to_the_bins(device):
    data = {"X": np.ones((N, 2)), "y": np.arange(N), "base_margin": np.ones(N)}
    model = fit(data, n_estimators=1)._model
    scores = to_host(raw_scores(model, prepared(data, device), device))
    np.testing.assert_array_equal(scores, np.full((1, N), (N - 1) / 2))


def test_trees_from_other_cuts_are_refused_by_the_bins(device):
    X = np.random.default_rng(3).normal(size=(2 * N, 2))
    model = GBMRegressor(n_estimators=1, device="cpu").fit(X[:N], X[:N, 1]).booster_._model
    dataset = prepared({"X": X[N:], "y": X[N:, 1]}, device)
    with pytest.raises(ValueError, match="inside one of its bins"):
        raw_scores(model, dataset, device)
