"""What the tests of GPU frames rely on. With the real cuDF, these check the stand-in's claims."""

import pickle

import dask
import numpy as np
import pandas as pd
import pytest

from tests import standins
from tests.gpu_frames import every_kind

pytestmark = pytest.mark.gpu

X, _ = every_kind(40)


@pytest.fixture
def frame():
    cudf, _ = standins.import_rapids()
    return cudf.from_pandas(X)


def test_a_frame_survives_the_gpu_a_pickle_and_dask(frame):
    _, dask_cudf = standins.import_rapids()
    lazy = dask_cudf.from_cudf(frame, npartitions=3)
    assert isinstance(lazy, dask_cudf.DataFrame) and isinstance(lazy["int"], dask_cudf.Series)
    for copy in frame, pickle.loads(pickle.dumps(frame)), lazy.compute(scheduler="sync"):
        assert type(copy) is type(frame)
        found = copy.to_pandas().astype({"text": "str"})
        pd.testing.assert_frame_equal(found, X, check_index_type=False)


@pytest.mark.parametrize("columns", ["category", list(X)], ids=["series", "frame"])
def test_dask_accepts_partitions_one_by_one(frame, columns):
    _, dask_cudf = standins.import_rapids()
    pieces = [dask.delayed(frame[columns].iloc[rows]) for rows in (slice(9), slice(9, None))]
    lazy = dask_cudf.from_delayed(pieces, meta=frame[columns].head(0))
    assert lazy.compute(scheduler="sync").shape == X[columns].shape


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (np.asarray, TypeError),
        (np.shape, TypeError),
        (lambda frame: np.shape(frame["int"]), TypeError),
        (lambda frame: list(frame["int"]), TypeError),
        (lambda frame: frame.index.tolist(), TypeError),
        (lambda frame: frame.take([0], axis=1), NotImplementedError),
        (lambda frame: frame["text"].to_cupy(), TypeError),
        (lambda frame: frame["decimal"].factorize(), NotImplementedError),
        (lambda frame: frame["time"].values, ValueError),
        (lambda frame: frame["nullable"].values, ValueError),
        (lambda frame: frame["float"].to_numpy(float), ValueError),
        (lambda frame: hasattr(frame["category"], "__cuda_array_interface__"), TypeError),
    ],
)
def test_it_refuses(frame, call, error):
    with pytest.raises(error):
        call(frame)
