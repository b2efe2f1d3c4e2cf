"""A search on a cluster is the search that one process makes."""

import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from gpugbm import DaskGBMRegressor, GBMRegressor, GBMSearchCV
from tests.dask.clusters import chunked, fingerprint, make_rows
from tests.real_data import flights


def search_flights(n_rows, folder, folds=5, **options):
    """The built-in search of partitioned Parquet on the current client, and that of one frame."""
    (X, y), (X_test, _) = flights(n_rows)
    X = X.astype(dict.fromkeys(X.select_dtypes("category"), str)).reset_index(drop=True)
    dd.from_pandas(X.assign(delay=y), npartitions=7).to_parquet(folder)
    lazy = dd.read_parquet(folder)
    on_cluster = GBMSearchCV(DaskGBMRegressor(**options), folds=folds)
    on_cluster.fit(lazy.drop(columns="delay"), lazy.delay)
    return on_cluster, GBMSearchCV(GBMRegressor(**options), folds=folds).fit(X, y), X_test


def test_the_flights_are_searched_in_one_call_as_they_are_locally(client, tmp_path):
    on_cluster, local, X_test = search_flights(20_000, tmp_path, 2, learning_rate=0.45, n_jobs=1)
    assert local.cv_results_["n_rounds"].max() > 20  # so a candidate passed its first stage
    assert len(on_cluster.best_estimator_.report_.workers) == 3
    assert fingerprint(on_cluster.best_estimator_) == fingerprint(local.best_estimator_)
    tables = (pd.DataFrame(search.cv_results_) for search in (on_cluster, local))
    pd.testing.assert_frame_equal(
        *(table.drop(columns="mean_fit_time") for table in tables), check_exact=True
    )
    predicted = on_cluster.predict(dd.from_pandas(X_test, npartitions=2, sort=False))
    np.testing.assert_array_equal(predicted.compute(), local.predict(X_test))


def test_one_bar_and_only_the_winners_warnings_come_from_a_cluster(client, capsys):
    estimator = DaskGBMRegressor(n_estimators=3, max_depth=2, verbose=True, client=client)
    search, data = GBMSearchCV(estimator, folds=2), chunked(400, *make_rows())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "No tree")
        search.set_params(param_grid={"min_split_loss": [1e9, 0]}).fit(*data)
    assert sum("gpugbm:" in line for line in capsys.readouterr().err.split("\n")) == 1
    with pytest.warns(UserWarning, match="No tree"):
        search.set_params(param_grid={"min_split_loss": [1e9]}).fit(*data)
