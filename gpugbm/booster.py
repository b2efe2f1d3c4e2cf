"""The trained model as users hold it: a documented, stable interface around `model.Model`."""

from copy import deepcopy
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np

from gpugbm.checks import check_choice, check_flag
from gpugbm.data.schema import ColumnInfo
from gpugbm.export.dataframe import trees_to_dataframe
from gpugbm.export.xgboost import to_xgboost
from gpugbm.model import model_file, prediction
from gpugbm.model.model import Model
from gpugbm.storage import Location
from gpugbm_kernels.device import Array

if TYPE_CHECKING:
    import onnx
    import pandas
    import xgboost


class Booster:
    """A trained model. It never changes, and needs neither a GPU nor a cluster.

    Take one from a fitted estimator's `booster_`, or from `Booster.load`. Several threads may
    predict with it at once. ``booster[:n]`` is the model of its first `n` rounds.

    Attributes
    ----------
    fingerprint : str
        A hex digest of everything that decides a prediction, column names aside.
    n_rounds, n_outputs : int
        Each round has a tree for each output.
    best_iteration : int or None
        The last round that predictions use, counted from 0; None without early stopping.
    classes : ndarray or None
        A classifier's labels, in the order of its probabilities; None for other models.
    feature_names : tuple of str or None
        The training data's column names, in order; None if it had none.
    columns : tuple of records
        Each column's `name`, `kind` and `categories`, and whether these are `ordered`.
    params : dict or None
        The parameters of its last fit as plain JSON, which an estimator's constructor takes.
    """

    __iter__ = None  # Python would otherwise try to iterate by way of `__getitem__`.

    def __init__(self, model: object = None, *arguments: object, **options: object) -> None:
        # It takes any arguments, so that a call in XGBoost's style gets this advice.
        if not isinstance(model, Model):
            raise TypeError(
                "Booster has no public constructor. Read a file with Booster.load(path), or take "
                "a fitted estimator's booster_."
            )
        self._model = model

    def __repr__(self) -> str:
        model = self._model
        best = "" if model.best_iteration is None else f", best_iteration={model.best_iteration}"
        return (
            f"<{type(self).__name__} objective={model.objective_text}, n_rounds={model.n_rounds}"
            f"{best}, n_features={model.schema.n_features}, n_outputs={model.n_outputs}>"
        )

    @property
    def fingerprint(self) -> str:
        """A hex digest of everything that decides a prediction, column names aside."""
        return self._model.fingerprint

    @property
    def n_rounds(self) -> int:
        """Boosting rounds, each of one tree per output."""
        return self._model.n_rounds

    @property
    def n_outputs(self) -> int:
        """Raw scores per row: one for each target, or for each class if there are over two."""
        return self._model.n_outputs

    @property
    def best_iteration(self) -> int | None:
        """The last round that predictions use, counted from 0; None without early stopping."""
        return self._model.best_iteration

    @property
    def classes(self) -> np.ndarray | None:
        """A classifier's labels, in the order of its probabilities; None for other models."""
        return self._model.classes

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The training data's column names, in order; None if it had none."""
        return self._model.schema.names

    @property
    def columns(self) -> tuple[ColumnInfo, ...]:
        """A record for each column of the training data.

        Its `name` is None if the data had none. Its `kind` is "number", "text", "datetime",
        "timedelta" or, if it had no values, "empty". `categories` has a categorical column's
        values, with times as seconds, and is otherwise None. If `ordered` is true, they are listed
        and split in the order of their dtype.
        """
        return self._model.schema.columns

    @property
    def params(self) -> dict[str, Any] | None:
        """The parameters of its last fit as plain JSON; None for a model of release 0.1.0.

        ``GBMRegressor(**booster.params)`` has the same parameters. A function of yours is only
        named here, and `fit` asks for it.
        """
        record = self._model.record
        return deepcopy(record.params) if record else None

    def __getitem__(self, rounds: slice) -> Self:
        """The model of the first rounds. It predicts with all of them, whichever was the best."""
        if not isinstance(rounds, slice):
            raise TypeError(f"A Booster takes a slice of rounds, as in [:10], not {rounds!r}.")
        start, stop, step = rounds.indices(self.n_rounds)
        if (start, step) != (0, 1):
            raise ValueError(
                "A slice of a Booster must start at round 0 and skip none, as each round builds on "
                "those before it. To predict with other rounds, pass iteration_range."
            )
        return type(self)(model=self._model.first_rounds(stop))

    def predict(
        self,
        X: Any,
        *,
        raw: bool = False,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> Array:
        """Predict on the target's scale, so probabilities for a classifier.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (n_rows, n_features), dict or list of dicts
            Columns are matched to the training data's by name, and categories by value. A dict is
            one row, in which None is missing and a time may be ISO 8601 text.
        raw : bool, default=False
            Return raw scores, such as log-odds: the sum of the trees, before the link function.
        base_margin : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
            Raw scores to start from, in place of the model's base score.
        iteration_range : (start, stop), optional
            Use the rounds from `start` up to but not including `stop`. The default is all rounds
            or, after early stopping, those up to and including `best_iteration`.
        device : {"auto", "cpu", "cuda"}, default="auto"
            Where to compute; the result is the same to the bit. "auto" takes a GPU for data that
            lies on one, and for large jobs.
        n_jobs : int, optional
            The number of CPU threads. The default is all cores.

        Returns
        -------
        float64 array of shape (n_rows,) or (n_rows, n_outputs)
            On the GPU if `X` is. With two classes, the probability of the second.
        """
        return prediction.predict(
            self._model,
            X,
            raw=raw,
            base_margin=base_margin,
            iteration_range=iteration_range,
            device=device,
            n_jobs=n_jobs,
        )

    def predict_contributions(
        self,
        X: Any,
        *,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> Array:
        """Split each raw score into the columns' exact SHAP values, and a bias.

        Parameters
        ----------
        X, base_margin, iteration_range, device, n_jobs
            As in `predict`.

        Returns
        -------
        float64 array of shape (n_rows, n_features + 1) or (n_rows, n_outputs, n_features + 1)
            Columns are in the training data's order, and the bias comes last.
        """
        return prediction.predict_contributions(
            self._model,
            X,
            base_margin=base_margin,
            iteration_range=iteration_range,
            device=device,
            n_jobs=n_jobs,
        )

    def predict_interactions(
        self,
        X: Any,
        *,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> Array:
        """Split each SHAP value into a main effect and exact interactions with the other columns.

        Parameters
        ----------
        X, base_margin, iteration_range, device, n_jobs
            As in `predict`.

        Returns
        -------
        float64 array of shape (n_rows, [n_outputs,] n_features + 1, n_features + 1)
            Symmetric matrices, with the main effects and then the bias on the diagonal. Summing
            over the last axis gives `predict_contributions`.
        """
        return prediction.predict_interactions(
            self._model,
            X,
            base_margin=base_margin,
            iteration_range=iteration_range,
            device=device,
            n_jobs=n_jobs,
        )

    def apply(
        self,
        X: Any,
        *,
        iteration_range: tuple[int, int] | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> Array:
        """Find the leaf that each row reaches in each tree.

        Parameters
        ----------
        X, iteration_range, device, n_jobs
            As in `predict`.

        Returns
        -------
        int32 array of shape (n_rows, n_trees)
            Node numbers, as in `trees_to_dataframe`. The trees are in the order of the rounds, and
            within a round in that of the outputs.
        """
        return prediction.find_leaves(
            self._model, X, iteration_range=iteration_range, device=device, n_jobs=n_jobs
        )

    def feature_importances(self, kind: str = "gain") -> np.ndarray:
        """Each column's share of the splits, in the rounds up to `best_iteration`.

        Parameters
        ----------
        kind : {"gain", "cover", "splits"}, default="gain"
            What each split counts for: its reduction of the loss, the sum of its rows' hessians,
            or 1.

        Returns
        -------
        float64 array of shape (n_features,)
            It sums to 1, or is all zero if no tree has a split.
        """
        check_choice("kind", kind, ("gain", "cover", "splits"))
        return self._model.feature_importances(kind)

    def trees_to_dataframe(self) -> "pandas.DataFrame":
        """List the nodes, tree by tree, root first.

        Returns
        -------
        pandas.DataFrame
            Its columns are `tree`, `round`, `output`, `node`, `depth`, `feature` (a name, or a
            position if the columns had no names), `threshold` (lower values go left), `categories`
            (those that go left), `missing_left`, `left`, `right`, `gain`, `count` (training rows),
            `cover` (their hessians) and `value` (what the node adds if it is a leaf). What does not
            apply is null. A split of ordered categories has both `categories` and a `threshold`,
            which is a position in their order.
        """
        return trees_to_dataframe(self._model)

    def to_xgboost(self, *, category_codes: bool = False) -> "xgboost.Booster":
        """The rounds up to `best_iteration` as an XGBoost model, for tools that read those.

        Parameters
        ----------
        category_codes : bool, default=False
            Leave out the table by which XGBoost matches a frame's categories by value. Treelite
            refuses a model that has one. Categorical columns must then be given as codes, which
            are positions in the lists of the exported model's `attr("categories")`.

        Returns
        -------
        xgboost.Booster

        Raises
        ------
        ImportError
            If XGBoost is older than 3.1 or, for several quantiles, than 3.4.

        Warns
        -----
        UserWarning
            For what XGBoost cannot hold, such as thresholds that are too fine for float32.
        """
        return to_xgboost(self._model, check_flag("category_codes", category_codes))

    def to_onnx(self, *, matrix: bool = False) -> "onnx.ModelProto":
        """The rounds up to `best_iteration` as an ONNX model, which reads raw columns.

        It has an input of shape (n_rows, 1) for each named column, or else the one matrix "X". Text
        is a string, integer categories from 2**53 up are int64 or uint64, and all else is float64,
        with times as seconds. A model that was trained with a "base_margin" takes that too.

        Parameters
        ----------
        matrix : bool, default=False
            Take named columns as the one matrix "X" too, in the order of `feature_names`. It is
            much quicker for thousands of columns, but cannot hold text or long integers.

        Returns
        -------
        onnx.ModelProto
            A classifier's outputs are "label" and "probabilities", and any other's is "variable".

        Raises
        ------
        ValueError
            For categories or labels that ONNX cannot express, or if the model would exceed 2 GB.

        Warns
        -----
        UserWarning
            If missing text could be taken for a category, such as "" or "None".
        """
        from gpugbm.export.onnx import to_onnx  # It needs onnx, which is optional.

        return to_onnx(self._model, check_flag("matrix", matrix))

    def save(self, path: Location | IO[Any]) -> None:
        """Write the model as JSON, exact to the bit.

        Parameters
        ----------
        path : str, path or open file
            A local file in a folder that exists, or an fsspec URL; either is replaced atomically.
            A file that is open for text or bytes is written to where it stands, and is left open.
        """
        model_file.write(self._model, path)

    @classmethod
    def load(cls, path: Location | IO[Any]) -> Self:
        """Read a file that `save` wrote, or a checkpoint's trees, of this or an earlier release.

        Parameters
        ----------
        path : str, path or open file
            A local file, an fsspec URL, or a `checkpoint_dir` that holds exactly one checkpoint.
            A file that is open for text or bytes is read from where it stands to its end.

        Returns
        -------
        Booster

        Raises
        ------
        ValueError
            If the file is damaged, is not a gpugbm model, or has a newer format.
        """
        return cls(model=model_file.read(path))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model file's versioned document, so that later releases open it."""
        return model_file.to_state(self._model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(type(self)(model=model_file.from_state(state))))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It never changes.


def model_of(booster: Booster) -> Model:
    """The model inside, for gpugbm's own code. As a method it would be part of the public API."""
    return booster._model


def booster_of(model: Any) -> Booster:
    """What a user passes as a model: a Booster, or a fitted estimator."""
    booster = getattr(model, "booster_", model)
    if not isinstance(booster, Booster):
        raise TypeError(f"Expected a Booster or a fitted gpugbm estimator, not {model!r}.")
    return booster
