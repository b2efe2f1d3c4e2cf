"""Data with awkward columns, and fits on in-process ranks."""

from itertools import pairwise

import numpy as np

from gpugbm import Booster
from gpugbm.backend import select_device
from gpugbm.callbacks.monitor import Monitor
from gpugbm.data.partition import Partition
from gpugbm.fold_plan import plan_validation
from gpugbm.job import Job
from gpugbm.params import Params
from gpugbm.training.train import train
from tests.ranks import on_ranks


def awkward_columns(rng, n_rows):
    """Smooth, skewed, few-valued, mostly zero, partly missing, infinite and constant."""
    X = np.column_stack(
        [
            rng.normal(size=n_rows),
            rng.lognormal(sigma=2, size=n_rows),
            rng.integers(-2, 3, n_rows),
            np.where(rng.random(n_rows) < 0.9, 0, rng.normal(size=n_rows)),
            np.where(rng.random(n_rows) < 0.3, np.nan, rng.normal(size=n_rows)),
            rng.choice([-np.inf, -0.0, 0.0, 1e-40, 1.5, np.inf, np.nan], n_rows),
            np.ones(n_rows),
        ]
    )
    return X.astype(np.float32)


def few_valued_columns(rng, n_rows, n_columns):
    """Columns on both sides of each limit on a field of a byte, some with values below zero."""
    counts = np.resize([2, 2, 3, 4, 1, 5, 16, 17], n_columns)
    X = rng.integers(0, counts, (n_rows, n_columns)) - (np.arange(n_columns) % 7 == 3)
    has_gaps = np.arange(n_columns) % 11 == 2
    return np.where(has_gaps & (rng.random(X.shape) < 0.1), np.nan, X).astype(np.float32)


def signal_of(X, rng):
    tame = np.nan_to_num(X[:, :6].astype(np.float64), nan=1.0).clip(-3, 3)
    noise = rng.normal(size=len(X))
    return (
        tame[:, 0] * tame[:, 2] + tame[:, 1] + 2 * tame[:, 3] - tame[:, 4] + tame[:, 5] / 2 + noise
    )


def deal(data, sizes, n_ranks):
    """Cut the fields of a `Partition` into partitions of these sizes, and deal them out in turn."""
    ends = np.cumsum([0, *sizes])
    assert ends[-1] == len(data["y"])
    parts = [
        Partition(**{name: rows[start:stop] for name, rows in data.items()}, index=index)
        for index, (start, stop) in enumerate(pairwise(ends))
    ]
    return [parts[rank::n_ranks] for rank in range(n_ranks)]


def train_on_ranks(parts_by_rank, devices="cpu", n_jobs=1, plan=None, **params):
    """The progress at the end. `devices` is one kind for all ranks, or a list."""
    checked = Params(**params)
    job = Job(checked, folds=plan or plan_validation(checked))
    kinds = [devices] * len(parts_by_rank) if isinstance(devices, str) else devices
    monitor = Monitor(job.params.n_estimators)

    def run(collective):
        observer = monitor if collective.rank == 0 else None
        with select_device(kinds[collective.rank], n_jobs) as device:
            train(job, parts_by_rank[collective.rank], [], device, collective, observer)

    with monitor:
        on_ranks(len(parts_by_rank), run)
    return monitor.progress


def fit_on_ranks(parts_by_rank, devices="cpu", n_jobs=1, **params):
    return Booster(train_on_ranks(parts_by_rank, devices, n_jobs, **params).model)


def fit(data, device="cpu", n_jobs=1, **params):
    return fit_on_ranks([[Partition(**data)]], device, n_jobs, **params)
