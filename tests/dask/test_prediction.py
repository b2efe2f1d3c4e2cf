"""What lazy predictions must carry between the client and its workers, besides the values."""

import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from gpugbm import DaskGBMClassifier, DaskGBMRegressor, GBMClassifier, GBMRegressor
from gpugbm.data.schema import Schema
from tests.dask.clusters import SMALL, eventually
from tests.forests import random_booster

FRAME = pd.DataFrame({"shop": ["a", "b"] * 600})
y = np.arange(len(FRAME)) % 2


def fitted(**options):
    model = DaskGBMRegressor(**SMALL)
    model.booster_ = GBMRegressor(**SMALL).fit(FRAME, y, **options).booster_
    return model


def test_a_workers_warning_reaches_the_client_but_not_once_for_each_partition(client):
    renamed = dd.from_pandas(FRAME + "!", npartitions=8)
    n_before = len(client.get_events("warn"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fitted().predict(renamed).compute()
        eventually(lambda: any("did not see" in str(warning.message) for warning in caught))
    assert 1 <= len(client.get_events("warn")) - n_before <= len(client.nthreads())


def test_without_a_cluster_the_warning_is_an_ordinary_one():
    predicted = fitted().predict(dd.from_pandas(FRAME + "!", npartitions=2))
    with pytest.warns(UserWarning, match="did not see"):
        predicted.compute(scheduler="threads")


def test_a_margin_is_paired_by_position_though_one_partition_has_its_labels_reordered():
    labels = [*range(599, -1, -1), *range(600)]
    frame = dd.from_pandas(FRAME.set_axis(labels), npartitions=2, sort=False)
    margin, model = pd.Series(np.arange(len(FRAME))), fitted(base_margin=y / 2)
    found = model.predict(frame, base_margin=margin).compute(scheduler="sync")
    np.testing.assert_array_equal(found, model.predict(FRAME, base_margin=margin))


def test_interactions_have_the_local_bits(client):
    frame = FRAME.assign(size=np.arange(len(FRAME)) % 7.0)
    labels, margin = (y * frame["size"]) % 3, np.random.default_rng(0).normal(size=(len(y), 3))
    local, model = GBMClassifier(**SMALL), DaskGBMClassifier(**SMALL)
    model.booster_ = local.fit(frame, labels, base_margin=margin).booster_
    lazy = model.predict_interactions(dd.from_pandas(frame, npartitions=3), base_margin=margin)
    expected = local.predict_interactions(frame, base_margin=margin)
    assert lazy.shape[1:] == (3, 3, 3) and expected[:, :, 0, 1].any()
    np.testing.assert_array_equal(lazy.compute(), expected)


def test_a_partitions_result_that_no_worker_could_hold_is_refused(client):
    model = DaskGBMRegressor(**SMALL)
    model.booster_ = random_booster(schema=Schema(4999))
    lazy = model.predict_interactions(da.zeros((5000, 4999), dtype=np.uint8, chunks=-1))
    assert lazy.shape == (5000, 5000, 5000)
    with pytest.raises(MemoryError, match=r"needs 1,000,000 MB .* Dask worker"):
        lazy.compute()
