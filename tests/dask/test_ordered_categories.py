"""Ordered categories, and training on from a file, on worker processes."""

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import gpugbm
from gpugbm import Booster, DaskGBMRegressor, GBMRegressor
from tests.dask.clusters import fingerprint, local_twin
from tests.test_ordered_categories import IN_ORDER, RISING, SIZES, X, y


def lazy(frame):
    return dd.from_pandas(frame, npartitions=4)


@pytest.mark.parametrize("params", [IN_ORDER, RISING])
def test_a_frame_trains_predicts_and_goes_on_as_in_memory(client, params):
    frame, target = lazy(X), lazy(pd.Series(y))
    model = DaskGBMRegressor(**params).fit(frame, target)
    local = local_twin(model, X, y)
    assert model.booster_.columns[0].categories == tuple(SIZES)
    assert model.booster_.__getstate__() == local.booster_.__getstate__()
    as_text = lazy(X.astype({"size": "str"}))
    np.testing.assert_array_equal(model.predict(as_text).compute(), local.predict(X))

    model.booster_[:2].save(file := io.BytesIO())
    booster = Booster.load(io.BytesIO(file.getvalue()))
    continued = DaskGBMRegressor(**booster.params, warm_start=booster, device="cpu")
    assert fingerprint(continued.fit(frame, target)) == fingerprint(local)


def test_cross_validation_bins_by_the_constraint(client):
    found = gpugbm.cv(DaskGBMRegressor(**RISING), lazy(X), lazy(pd.Series(y)), folds=2)
    expected = gpugbm.cv(GBMRegressor(**RISING), X, y, folds=2)
    assert fingerprint(found.estimator) == fingerprint(expected.estimator)


def test_partitions_that_disagree_are_named(client):
    def reversed_in_one(frame):
        order = SIZES[::-1] if 0 in frame.index else SIZES
        return frame.assign(size=frame["size"].cat.reorder_categories(order))

    frame = lazy(X).map_partitions(reversed_in_one, meta=X[:0], enforce_metadata=False)
    with pytest.raises(ValueError, match=r"'size': The orders disagree.*partition 0 has"):
        DaskGBMRegressor(**IN_ORDER).fit(frame, lazy(pd.Series(y)))
