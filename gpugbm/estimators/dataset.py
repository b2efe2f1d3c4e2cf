"""`Dataset`, as users hold it. All that gpugbm's own code needs of one is on its `Handle`."""

from importlib import import_module
from typing import Any, NoReturn, Self

from gpugbm.data.array_like import is_dask_collection
from gpugbm.data.partition import Partition
from gpugbm.estimators.execution import Execution
from gpugbm.estimators.handle import CLOSED, Handle, LocalHandle
from gpugbm.params import Params


class Dataset:
    """Training data that is binned once, for any number of fits.

    Pass it to any estimator's `fit` in place of `X` and `y`. The model is the one that the raw data
    would give, and the fit runs where the Dataset lies: on the current Dask client's workers if an
    argument is a Dask collection, and otherwise in this process. Data in memory is not needed
    afterwards. `close`, or the end of a `with` block, frees the bins.

    Parameters
    ----------
    X, y, sample_weight, base_margin, qid
        As in `fit`. The estimator decides whether `y` holds targets or labels.
    max_bin : int, default=256
        As for an estimator, whose own must be the same.
    categorical_features : "auto", "keep_order", list or None, default="auto"
        As for an estimator, whose own must be "auto" or come to the same. A monotone constraint on
        ordered categories needs "keep_order" here.

    Examples
    --------
    >>> from gpugbm import Dataset, GBMRegressor
    >>> with Dataset([[0], [1], [2], [3]], [0, 0, 8, 8]) as data:
    ...     models = [GBMRegressor(max_depth=depth).fit(data) for depth in (1, 2)]
    >>> models[0].predict([[3]]).round()
    array([8.])
    """

    _handle: Handle | None

    def __init__(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        max_bin: int = Params.max_bin,
        categorical_features: Any = Params.categorical_features,
    ) -> None:
        params = Params(max_bin=max_bin, categorical_features=categorical_features)
        self._handle = _bin(Partition(X, y, sample_weight, base_margin, qid), params, Execution())

    def close(self) -> None:
        """Free the bins. Fitted models do not need them. Closing again does nothing."""
        handle, self._handle = self._handle, None
        if handle:
            handle.close()

    def __enter__(self) -> Self:
        handle_of(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not (handle := self._handle):
            return "<Dataset: closed>"
        where = "in this process" if isinstance(handle, LocalHandle) else "on Dask workers"
        return (
            f"<Dataset: {handle.n_rows:,} rows of {handle.summary.schema.n_features:,} columns, "
            f"max_bin={handle.params.max_bin}, {where}>"
        )

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        """Whatever reads features ends up here, be it `predict` or one of scikit-learn's tools."""
        raise _only_for_training("anything but fit, cv or a search")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Dataset cannot be pickled or copied, as its bins stay where they were made. Make it "
            "in the process that calls fit."
        )


def make_dataset(data: Partition, params: Params, execution: Execution) -> Dataset:
    """A Dataset that is binned as an estimator says. `data` may have groups and folds."""
    dataset = Dataset.__new__(Dataset)
    dataset._handle = _bin(data, params, execution)
    return dataset


def handle_of(dataset: Dataset) -> Handle:
    """The handle inside, for gpugbm's own code. As a method it would be part of the public API."""
    if dataset._handle is None:
        raise ValueError(CLOSED)
    return dataset._handle


def find_handle(data: Partition) -> Handle | None:
    """The handle if X is a Dataset. Raises if that comes with arguments that it has to hold."""
    if not isinstance(data.X, Dataset):
        return None
    if beside := [name for name in data.arguments if name not in ("groups", "folds")]:
        raise ValueError(
            f"X is a Dataset, so {' and '.join(beside)} cannot be passed beside it. It holds its "
            "own: Dataset(X, y, sample_weight, base_margin, qid)."
        )
    return handle_of(data.X)


def refuse_dataset(X: Any, use: str) -> None:
    if isinstance(X, Dataset):
        raise _only_for_training(use)


def _only_for_training(use: str) -> TypeError:
    return TypeError(
        f"A Dataset holds only bins to train on, so it cannot be used for {use}. Pass the raw data."
    )


def _bin(data: Partition, params: Params, execution: Execution) -> Handle:
    refuse_dataset(data.X, "another Dataset")
    if data.y is None:
        raise ValueError("Dataset requires y to be passed, but the target y is None")
    if execution.is_distributed or any(map(is_dask_collection, vars(data).values())):
        return import_module("gpugbm.dask.handle").DaskHandle(data, params, execution)
    return LocalHandle(data, params, execution)
