"""What is behind a `Dataset`: the way to its bins, wherever they lie, and the checks against them.

`LocalHandle` holds the bins in this process. `gpugbm.dask.handle` has the one for a cluster.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from typing import Any, Literal

import numpy as np

from gpugbm.backend import select_device
from gpugbm.callbacks.monitor import Monitor
from gpugbm.cluster.recovery import refuse_drop
from gpugbm.collective import SingleRank
from gpugbm.data.array_like import is_dask_collection
from gpugbm.data.classes import refuse_zero_class_weight
from gpugbm.data.column_keys import chosen_columns, columns_to_order, keeps_orders
from gpugbm.data.error_messages import column_label, listed
from gpugbm.data.partition import Partition, target_names
from gpugbm.data.per_row import check_same_order, without_columns
from gpugbm.estimators.execution import Execution, train_locally
from gpugbm.job import Job, RankSummary
from gpugbm.model.model import Model
from gpugbm.model.tree import thresholds_by_feature
from gpugbm.params import Params
from gpugbm.report import Report
from gpugbm.training.binned_shard import BinnedShard, BinnedSummary

Fetchable = Literal["y", "groups"]
CLOSED = "This Dataset is closed. Fit inside its `with` block, or before close()."


def binning_params(params: Params) -> dict[str, Any]:
    """The parameters that decide the bins. A monotone constraint asks for a column's order."""
    names = "max_bin", "categorical_features", "monotone_constraints"
    return {name: getattr(params, name) for name in names}


class Handle(ABC):
    """The client's side of binned rows: it checks a fit against them, and runs it where they lie.

    Of `params`, only the `binning_params` count.
    """

    summary: BinnedSummary

    def __init__(self, data: Partition, params: Params) -> None:
        self.arguments = frozenset(data.arguments)  # the per-row ones that were given, by name
        self.target_names = target_names(data.y)
        self.params = Params(**deepcopy(binning_params(params)))

    @property
    def n_rows(self) -> int:
        """The number of rows that were given, with those of weight zero."""
        return self.summary.n_given_rows

    @property
    def outline(self) -> Partition:
        """A stand-in for the data, in checks that ask only whether an argument is None."""
        given: dict[str, Any] = dict.fromkeys(self.arguments, ...)
        return Partition(self, **given)

    @abstractmethod
    def fetch(self, name: Fetchable) -> np.ndarray:
        """An argument that was given, whole and in row order, with the rows of weight zero."""

    @abstractmethod
    def align(self, name: str, column: Any) -> Any:
        """A per-row argument that comes after the binning, in memory.

        Raises if its rows seem to be in another order than those that were binned.
        """

    @abstractmethod
    def train(
        self, job: Job, eval_data: Sequence[Partition], monitor: Monitor, execution: Execution
    ) -> tuple[Report, list[RankSummary]]:
        """Run the job where the bins lie. The summaries are those of the attempt that finished."""

    @abstractmethod
    def close(self) -> None:
        """Free the bins."""

    def reconcile(self, params: Params) -> Params:
        """The parameters of the same fit on the raw data. Raises if one contradicts the bins."""
        if params.max_bin != self.params.max_bin:
            raise ValueError(
                f"max_bin is {params.max_bin}, but the Dataset was binned with "
                f"max_bin={self.params.max_bin}. Give both the same."
            )
        if params.task == "ranking" and "qid" not in self.arguments:
            raise ValueError("A ranker needs each row's query: pass Dataset(X, y, qid=...)")
        refuse_zero_class_weight(params.class_weight)
        schema, own = self.summary.schema, self.params.categorical_features
        if keeps_orders(params.categorical_features, schema) and not keeps_orders(own, schema):
            raise ValueError(
                "categorical_features is 'keep_order', but the Dataset's is not. Give it to the "
                "Dataset, which chooses how its columns are split."
            )
        chosen = chosen_columns(params.categorical_features, schema, [])
        if chosen is None:
            return replace(params, categorical_features=own)
        # Text is always categorical, and a column without values never is.
        unlike = chosen ^ schema.codes.keys()
        others = {at for at in unlike if schema.kind(at) not in ("text", "empty")}
        to_order = columns_to_order(params, schema)
        if differing := sorted(others | {at for at in schema.orders if at not in to_order}):
            labels = [schema.names[at] for at in differing] if schema.names else differing
            raise ValueError(
                f"categorical_features differs from the Dataset's in the columns {listed(labels)}. "
                "Leave it at 'auto' to use the Dataset's."
            )
        return params

    def check_can_continue(self, model: Model) -> None:
        """Raise unless the model's trees can be applied to the bins, which a warm start needs."""
        schema, layout = self.summary.schema, self.summary.layout
        remedy = "Fit on the raw data, or continue a model that was trained on this Dataset."
        if model.schema != schema:
            raise ValueError(
                "warm_start cannot continue this model on the Dataset, as their columns or "
                f"categories differ. {remedy}"
            )
        if (feature := layout.find_split_bin(thresholds_by_feature(model.trees))) is not None:
            raise ValueError(
                "warm_start cannot continue this model on the Dataset, as it splits "
                f"{column_label(schema.names, feature)} inside one of the bins. {remedy}"
            )


class LocalHandle(Handle):
    """Bins in this process, on either device."""

    def __init__(self, data: Partition, params: Params, execution: Execution) -> None:
        super().__init__(data, params)
        with select_device(execution.device, execution.n_jobs) as device:
            shard = BinnedShard([data], self.params, device, SingleRank())
        self._shard: BinnedShard | None = shard
        self.summary = shard.summary
        self._row_labels = without_columns(data.X)

    def align(self, name: str, column: Any) -> Any:
        column = in_memory(name, column)
        check_same_order(self._row_labels, name, column)
        return column

    def fetch(self, name: Fetchable) -> np.ndarray:
        return join_in_order(self._open_shard.targets.fetch(name))

    def train(
        self, job: Job, eval_data: Sequence[Partition], monitor: Monitor, execution: Execution
    ) -> tuple[Report, list[RankSummary]]:
        refuse_drop(execution.on_worker_loss)
        if any(is_dask_collection(one) for data in eval_data for one in vars(data).values()):
            raise TypeError(
                "This Dataset lies in this process, so the fit runs here, but an eval set is a "
                "Dask collection. Compute that, or make the Dataset from Dask collections."
            )
        return train_locally(job, self._open_shard, eval_data, monitor, execution)

    def close(self) -> None:
        self._shard = None

    @property
    def _open_shard(self) -> BinnedShard:
        if self._shard is None:
            raise ValueError(CLOSED)
        return self._shard


def in_memory(name: str, values: Any) -> Any:
    """The values, computed by Dask's current scheduler if they are a Dask collection."""
    if not is_dask_collection(values):
        return values
    if "distributed" not in sys.modules:  # Then there is no cluster, and it may not be installed.
        return values.compute()
    runner = import_module("gpugbm.dask.graph_runner").GraphRunner(None, Execution.timeout)
    return runner.compute([values], f"compute {name}")[0]


def join_in_order(by_partition: Mapping[int, np.ndarray]) -> np.ndarray:
    return np.concatenate([by_partition[index] for index in sorted(by_partition)])
