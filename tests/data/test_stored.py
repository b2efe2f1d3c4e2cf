"""A law: a partition reads the same from a scratch file as from memory."""

import errno
import pickle
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from gpugbm.data.adapters import open_adapter
from gpugbm.data.partition import Partition
from gpugbm.data.scratch import ScratchFile, pack, unpack
from gpugbm.data.stored import store
from tests import standins
from tests.data.generated import RandomData
from tests.data.loading import assert_reads_as, load_partitions, train_on_ranks, values
from tests.gpu_frames import every_kind


@pytest.fixture
def stored(tmp_path):
    """Stores X, and then moves it to another file, as between workers."""

    def through_files(X):
        packed = pack(store(X, open_adapter(X), ScratchFile(tmp_path)))
        return unpack(*pickle.loads(pickle.dumps(packed)), ScratchFile(tmp_path))

    return through_files


def assert_same(partition, stored, **params):
    expected = load_partitions([partition], **params)
    found = load_partitions([replace(partition, X=stored(partition.X))], **params)
    assert repr(found.schema) == repr(expected.schema)
    for table, original in zip(found.tables, expected.tables, strict=True):
        assert table.is_stored and table.dtype == original.dtype
        assert_reads_as(table, values(expected))


@pytest.mark.parametrize("seed", range(20))
def test_random_data_in_any_container(stored, seed):
    rng = np.random.default_rng(seed)
    data = RandomData(rng)
    for partition in (one for of_rank in data.scattered(rng) for one in of_rank):
        if np.any(partition.sample_weight) and not open_adapter(partition.X).is_mostly_zeros():
            assert_same(partition, stored, categorical_features=data.categorical)


CONTAINERS = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "objects": lambda frame: frame.drop(columns="interval").astype(object),
    "arrow": lambda frame: pa.table(frame.drop(columns="interval")),
    "polars": lambda frame: pl.from_pandas(frame.drop(columns=["interval", "ids"])),
    "masked": lambda frame: np.ma.masked_less(frame[["int", "int"]].to_numpy(), 9),
    "big-endian": lambda frame: frame[["float", "int"]].to_numpy().astype(">f8"),
    "records": lambda frame: frame[["float", "int", "bool"]].to_records(index=False),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("categorical", ["auto", [0, 1]])
def test_columns_of_every_kind(stored, container, categorical):
    X, y = every_kind()
    partition = Partition(CONTAINERS[container](X), y, np.arange(len(y)) % 5)
    assert_same(partition, stored, categorical_features=categorical)


@pytest.mark.gpu
@pytest.mark.parametrize("container", ["cudf", "cupy", "sparse"])
def test_data_on_a_gpu_is_read_back_on_the_host(stored, container):
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    X, y = every_kind()
    numbers = X[["float", "int"]].to_numpy()
    X = {
        "cudf": lambda: standins.import_rapids()[0].from_pandas(X),
        "cupy": lambda: cupy.asarray(numbers),
        "sparse": lambda: csr_matrix(sparse.csr_matrix(numbers)),
    }[container]()
    assert not stored(X).on_gpu
    assert_same(Partition(X, y.to_numpy()), stored)


@pytest.mark.parametrize("kind", [int, Decimal])
def test_long_ids_stay_apart(stored, kind):
    X = pd.DataFrame({"id": [kind(2**70 + row % 3) for row in range(9)]})
    assert_same(Partition(X, np.zeros(9)), stored, categorical_features=["id"])


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("categorical", ["auto", [1]])
def test_a_sparse_matrix_gives_the_same_model(stored, form, categorical):
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 9, (400, 40)) * (rng.random((400, 40)) < 0.1)
    partition = Partition(sparse.coo_array(dense).asformat(form), dense.sum(1), np.arange(400) % 3)
    from_file, from_memory = (
        train_on_ranks([[one]], n_estimators=2, categorical_features=categorical).fingerprint
        for one in (replace(partition, X=stored(partition.X)), partition)
    )
    assert from_file == from_memory


def test_errors_name_the_column_and_the_index_is_checked(stored):
    X = pd.DataFrame({"good": [1, 2], "bad": [1, "one"]})
    with pytest.raises(TypeError, match=r"(?s)partition 3.*'bad'.*mix numbers and text"):
        load_partitions([Partition(stored(X), [0, 1], index=3)])
    with pytest.raises(ValueError, match="in another order"):
        load_partitions([Partition(stored(X[["good"]]), X["good"][::-1])])


def test_a_file_has_no_name_and_keeps_to_its_limit(tmp_path):
    file = ScratchFile(tmp_path, max_bytes=100)
    array = file.append(np.arange(10))
    with pytest.raises(OSError) as raised:
        file.append(np.arange(3))
    assert raised.value.errno == errno.ENOSPC
    assert array[8:99].tolist() == [8, 9] and not list(tmp_path.iterdir())
