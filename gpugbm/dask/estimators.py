"""The estimators for Dask collections.

Each is its local estimator with three steps replaced: training goes through `cluster.recovery` to
the `launcher`, predictions go to `prediction`, and `score` goes to `scoring`.
"""

from collections.abc import Collection, MappingView
from copy import copy
from functools import partial
from numbers import Integral
from typing import Any, ClassVar

import dask
import numpy as np
from distributed import Client

from gpugbm.callbacks.monitor import Monitor
from gpugbm.checks import check_choice, check_number
from gpugbm.cluster.recovery import ACTIONS, Policy, refuse_drop, train_with_recovery
from gpugbm.dask import scoring
from gpugbm.dask.alignment import check_has_columns, is_frame
from gpugbm.dask.graph_runner import GraphRunner
from gpugbm.dask.launcher import DaskLauncher, name_sets
from gpugbm.dask.persisted_data import PersistedData
from gpugbm.dask.prediction import ForwardingWarnings, compare_indexes, map_rows
from gpugbm.dask.row_order import warn_if_sorted_apart
from gpugbm.dask.supervisor import Supervisor, borrow_client
from gpugbm.dask.versions import check_worker_versions
from gpugbm.data.partition import Partition
from gpugbm.data.tables.read import read_table
from gpugbm.estimators import GBM, GBMClassifier, GBMRanker, GBMRegressor, estimator
from gpugbm.estimators.execution import Execution
from gpugbm.estimators.prediction import Predict, RowResult
from gpugbm.estimators.scoring import choose_score, score_inputs
from gpugbm.job import Job
from gpugbm.model.prediction import margin_warning
from gpugbm.notices import warn
from gpugbm.report import Report


@estimator
class DaskGBM(GBM):
    """Moves an estimator's work to a cluster.

    Parameters
    ----------
    client : distributed.Client or None, default=None
        The cluster to train on; None is the current client. Pickling leaves it out.
    timeout : float, default=60.0
        The seconds for which a worker may be silent before it counts as lost. It does not limit how
        long a worker that is alive may work.
    on_worker_loss : {"resume", "raise", "drop"} or callable, default="resume"
        "resume" computes the lost partitions again and ends with the same model, "raise" raises
        `WorkerLostError`, and "drop" goes on without the lost worker's rows. A callable is given an
        event with `worker`, `cause`, `rows` and `round`, and returns one of the three.
    workers : list of str or None, default=None
        The names or addresses of the workers that a fit may use; None is all. Fits on separate
        workers run at the same time.
    """

    _local: ClassVar[type[GBM]]

    client: Client | None = None
    timeout: float = Execution.timeout
    on_worker_loss: Policy = Execution.on_worker_loss
    workers: Collection[str | int] | str | None = None

    def to_local(self) -> Any:
        """Make the same estimator for data in memory.

        Returns
        -------
        GBMRegressor, GBMClassifier or GBMRanker
            Fitted if this one is. Its pickle loads where Dask is not installed.
        """
        state = dict(vars(self))
        for name in ("client", "timeout", "on_worker_loss", "workers"):
            state.pop(name, None)  # A pickle of release 0.1.0 has no `workers`.
        local: Any = self._local()
        vars(local).update(state)
        return local

    @property
    def _execution(self) -> Execution:
        timeout = check_number("timeout", self.timeout, positive=True)
        if not callable(self.on_worker_loss):
            check_choice("on_worker_loss", self.on_worker_loss, ACTIONS)
        workers = _check_workers(self.workers)
        return Execution(
            self.device, self.n_jobs, True, self.client, timeout, self.on_worker_loss, workers
        )

    def _train(
        self, job: Job, data: Partition, eval_data: list[Partition], monitor: Monitor
    ) -> Report:
        execution = self._execution
        if job.folds is not None:
            refuse_drop(self.on_worker_loss)
        sets = {"": data} | name_sets(job, eval_data)
        with borrow_client(self.client) as client:
            supervisor = Supervisor(client, execution.timeout, execution.workers)
            persisted = PersistedData(supervisor, sets)
            for prefix, collections in sets.items():
                warn_if_sorted_apart(collections, prefix)
            with supervisor, persisted:
                launcher = DaskLauncher(supervisor, persisted, self.device, self.n_jobs)
                return train_with_recovery(launcher, job, monitor, self.on_worker_loss)

    def _map_rows(self, function: Predict, X: Any, base_margin: Any, result: RowResult) -> Any:
        data = Partition(X, None, base_margin=base_margin)
        if not dask.is_dask_collection(X):
            warn_if_sorted_apart(data)
            if is_frame(base_margin) or isinstance(base_margin, dask.array.Array):
                # It is no larger than the result, which is in memory too.
                (base_margin,) = self._runner.compute([base_margin], "compute base_margin")
            return super()._map_rows(function, X, base_margin, result)
        warned = self._check_call(data, takes_margin=result.takes_margin)
        function = partial(function, device=self.device, n_jobs=self._n_jobs_per_partition)
        runner = self._runner
        with runner.building_graphs():
            compare_indexes(data, runner)
            return map_rows(ForwardingWarnings(function, warned), X, base_margin, result, runner)

    def _score_rows(self, data: Partition) -> float:
        if not any(map(dask.is_dask_collection, vars(data).values())):
            return super()._score_rows(data)
        warned = self._check_call(data, takes_margin=True)
        options: dict[str, Any] = {"device": self.device, "n_jobs": self._n_jobs_per_partition}
        read = partial(score_inputs, self._task, self._model, **options)
        function, runner = choose_score(self._task, self._model), self._runner
        with runner.building_graphs():
            return scoring.score(function, ForwardingWarnings(read, warned), data, runner)

    @property
    def _runner(self) -> GraphRunner:
        return GraphRunner(self.client, self._execution.timeout)

    @property
    def _n_jobs_per_partition(self) -> int:
        """One by default, as a worker already predicts a partition on each of its threads."""
        return 1 if self.n_jobs is None else self.n_jobs

    def _check_call(self, data: Partition, *, takes_margin: bool) -> list[str]:
        """Fail or warn now, where that needs no rows, rather than later on a worker.

        Returns the warnings, so that the workers do not repeat them.
        """
        model = self._model
        template = _template_of(data.X, model.schema.n_features)
        table = read_table(template, model.schema)
        warned = list(model.mismatch_warnings(table.mismatches()))
        if takes_margin and (text := margin_warning(model, data.base_margin is not None)):
            warned.append(text)
        for text in warned:
            warn(text)
        warn_if_sorted_apart(data)
        check_worker_versions(self.client)
        return warned

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"client": None}
        if isinstance(self.workers, MappingView):  # such as `client.nthreads().keys()`
            state["workers"] = list(self.workers)
        return state

    def __sklearn_clone__(self) -> Any:
        """A client is a connection, so clones share it."""
        return GBM.__sklearn_clone__(copy(self)).set_params(client=self.client)


def _check_workers(workers: Any) -> frozenset[str] | None:
    """Names as text. A local cluster names its workers 0, 1, 2 and so on."""
    if workers is None:
        return None
    given = [workers] if isinstance(workers, str) else workers
    if not isinstance(given, Collection) or not all(
        isinstance(one, str | Integral) and not isinstance(one, bool) for one in given
    ):
        raise TypeError(f"workers must be a list of names or addresses, or None, not {workers!r}")
    if not len(given):
        raise ValueError("workers is empty. Name some workers, or pass None to use them all.")
    return frozenset(map(str, given))


def _template_of(X: Any, n_features: int) -> Any:
    """Data in memory that has X's columns. For a Dask collection, it has no rows."""
    check_has_columns(X)
    if is_frame(X):
        return X._meta
    if isinstance(X, dask.array.Array):
        return np.empty((0, n_features if np.isnan(X.shape[1]) else X.shape[1]))
    if dask.is_dask_collection(X):
        raise TypeError(f"X must be a Dask array or frame, not {type(X).__name__}")
    return X


@estimator
class DaskGBMRegressor(DaskGBM, GBMRegressor):
    """`GBMRegressor` on a Dask cluster. It gives the same model, bit for bit.

    Its methods take Dask arrays and frames, and its predictions are lazy.
    """

    _local = GBMRegressor


@estimator
class DaskGBMClassifier(DaskGBM, GBMClassifier):
    """`GBMClassifier` on a Dask cluster. It gives the same model, bit for bit.

    Its methods take Dask arrays and frames, and its predictions are lazy.
    """

    _local = GBMClassifier


@estimator
class DaskGBMRanker(DaskGBM, GBMRanker):
    """`GBMRanker` on a Dask cluster. It gives the same model, however the queries are partitioned.

    Its methods take Dask arrays and frames, and its predictions are lazy.
    """

    _local = GBMRanker
