"""Short ways to load and read data in tests."""

import copy

import numpy as np

from gpugbm import Booster
from gpugbm.collective import SingleRank
from gpugbm.data.partition import Partition
from gpugbm.data.shard import read_training_shard
from gpugbm.data.tables.read import read_table
from gpugbm.job import CallbackResult, Job
from gpugbm.params import Params
from gpugbm.training.train import train
from gpugbm_kernels.cpu import CpuDevice
from gpugbm_kernels.device import to_host
from tests.ranks import on_ranks

ALL = slice(None)
CLASSIFY = {"task": "classification", "objective": "log_loss"}


def load_partitions(partitions, collective=None, schema=None, classes=None, **params):
    collective = collective or SingleRank()
    return read_training_shard(partitions, Params(**params), collective, [], schema, classes)


def load(X, y=None, sample_weight=None, base_margin=None, qid=None, **params):
    y = np.zeros(np.shape(X)[0]) if y is None else y
    return load_partitions([Partition(X, y, sample_weight, base_margin, qid)], **params)


def load_on_ranks(partitions_by_rank, **params):
    return on_ranks(
        len(partitions_by_rank),
        lambda collective: load_partitions(
            partitions_by_rank[collective.rank], collective, **params
        ),
    )


class Recorder:
    def notify(self, notices):
        pass

    def begin(self, initial, digest):
        self.progress = copy.deepcopy(initial)
        return initial

    def observe(self, round_):
        self.progress.add(round_)
        return CallbackResult()


def train_on_ranks(partitions_by_rank, **params):
    job, recorder = Job(Params(**params)), Recorder()

    def run(collective):
        observer = recorder if collective.rank == 0 else None
        with CpuDevice(1) as device:
            train(job, partitions_by_rank[collective.rank], [], device, collective, observer)

    on_ranks(len(partitions_by_rank), run)
    return Booster(recorder.progress.model)


def partition_of(X, index):
    return Partition(X, np.zeros(np.shape(X)[0]), index=index)


def values(shard):
    return np.vstack([to_host(table.dense(ALL, ALL)) for table in shard.tables])


def read(X, schema):
    return to_host(read_table(X, schema).dense(ALL, ALL))


def assert_reads_as(table, expected):
    """Whole, by blocks of rows, by columns, and by a block that touches no edge."""
    expected = np.asarray(expected, float)
    n_rows, n_columns = expected.shape
    assert (table.n_rows, table.n_columns) == expected.shape
    blocks = [(ALL, ALL), (slice(1, n_rows - 1), slice(1, n_columns - 1)), (slice(0, 0), ALL)]
    blocks += [(ALL, slice(column, column + 1)) for column in range(min(n_columns, 12))]
    by_rows = list(table.row_blocks(expected.size // 3))
    assert [row for rows in by_rows for row in range(n_rows)[rows]] == list(range(n_rows))
    for rows, columns in blocks + [(rows, ALL) for rows in by_rows]:
        block = table.dense(rows, columns)
        assert block.dtype == table.dtype
        assert hasattr(block, "__cuda_array_interface__") == table.on_gpu
        np.testing.assert_array_equal(
            to_host(block).astype(float), expected[rows, columns], strict=True
        )
