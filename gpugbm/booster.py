"""The trained model, as users hold it."""

import math
import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpugbm.backend import select_device
from gpugbm.checks import check_choice, check_flag
from gpugbm.data.floats import array_module
from gpugbm.data.per_row import PerRow, check_same_order
from gpugbm.data.proxies import is_proxy
from gpugbm.data.tables import Table, read_table
from gpugbm.data.tables.base import ALL
from gpugbm.export.dataframe import trees_to_dataframe
from gpugbm.export.xgboost import to_xgboost
from gpugbm.model import contributions, forest, model_file
from gpugbm.model.contents import Model
from gpugbm.model.links import to_target_scale
from gpugbm.model.tree import LEAF
from gpugbm.notices import warn
from gpugbm.storage import Location
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.predict import Forest

if TYPE_CHECKING:
    import pandas
    import xgboost

# Under "auto", host rows go to a GPU only for this many walks from a root to a leaf. They take one
# core about a second, and so does starting CUDA.
_LEAST_GPU_WALKS = 1 << 27


class Booster(Model):
    """A trained model. It never changes, and needs neither a GPU nor a cluster.

    Take one from a fitted estimator's `booster_`, or from `Booster.load`. Several threads may
    predict with it at once.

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
    """

    def __init__(self, *arguments: object, **fields: Any) -> None:
        if arguments or "schema" not in fields:
            raise TypeError(
                "Booster has no public constructor. Read a file with Booster.load(path), or take "
                "a fitted estimator's booster_."
            )
        super().__init__(**fields)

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
        X : array, frame or sparse matrix of shape (n_rows, n_features)
            Columns match the training data's by name, and categories by value.
        raw : bool, default=False
            Give the sum of the trees, before the link: log-odds, for example.
        base_margin : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
            Raw scores to start from, in place of the model's base score.
        iteration_range : (start, stop), optional
            Use these rounds, `stop` excluded. The default is all up to `best_iteration`.
        device : {"auto", "cpu", "cuda"}, default="auto"
            Where to compute; the result is the same to the bit. "auto" takes a GPU for data that
            lies on one, and for large jobs.
        n_jobs : int, optional
            CPU threads. The default is all cores.

        Returns
        -------
        float64 array of shape (n_rows,) or (n_rows, n_outputs)
            On the GPU if `X` is. With two classes, the probability of the second.
        """
        link = "identity" if check_flag("raw", raw) else self._link
        result = self._map_scores(
            partial(to_target_scale, link),
            (self.n_outputs,),
            np.float64,
            X,
            base_margin=base_margin,
            iteration_range=iteration_range,
            device=device,
            n_jobs=n_jobs,
        )
        return result[:, 0] if self.n_outputs == 1 else result

    def _map_scores(
        self,
        finish: Callable[[Array, Device], Array],
        shape: tuple[int, ...],
        dtype: type,
        X: Any,
        *,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> Array:
        """Finish each block of raw scores, [output, row], into [*shape, row], and join them."""
        table, trees = read_table(X, self._schema), self._tree_range(iteration_range)
        start, n_trees = self._start(base_margin, X, table), trees.stop - trees.start
        with _choose_device(device, n_jobs, table, n_trees) as chosen:
            packed = self._forest(trees, table.is_sparse, chosen)

            def predict_block(rows: slice) -> Array:
                scores = chosen.xp.empty((self.n_outputs, rows.stop - rows.start))
                scores[...] = chosen.asarray(start(rows))
                if packed:
                    chosen.add_leaf_values(packed, forest.read_rows(table, rows, chosen), scores, 0)
                return finish(scores, chosen)

            return self._collect(predict_block, X, table, shape, dtype, n_trees, chosen)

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
        table, trees = read_table(X, self._schema), self._tree_range(iteration_range)
        start = self._start(base_margin, X, table)
        shape = (self.n_outputs, self._schema.n_features + 1)
        n_nodes = sum(len(tree.feature) for tree in self._trees[trees])  # each costs about a walk
        with _choose_device(device, n_jobs, table, n_nodes) as chosen:
            mean, work = np.zeros((self.n_outputs, 1)), n_nodes
            if packed := self._forest(trees, False, chosen):
                paths, stack_shape, means = self._explainer
                work *= stack_shape[1]  # a deep tree's nodes are visited for each quadrature point
                paths = forest.moved(paths._replace(trees=paths.trees[trees]), chosen)
                mean[:, 0] = list(map(math.fsum, means[trees].reshape(-1, self.n_outputs).T))

            def explain_block(rows: slice) -> Array:
                shap_values = chosen.xp.zeros((*shape, rows.stop - rows.start))
                shap_values[:, -1] = chosen.asarray(start(rows)) + chosen.asarray(mean)
                if packed:
                    block = chosen.asarray(table.dense(rows, ALL))
                    chosen.add_shap_values(packed.nodes, paths, stack_shape, block, shap_values)
                return shap_values

            result = self._collect(explain_block, X, table, shape, np.float64, work, chosen)
        return result[:, 0] if self.n_outputs == 1 else result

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
            Nodes as `trees_to_dataframe` numbers them. Trees go round by round, one per output.
        """
        table, trees = read_table(X, self._schema), self._tree_range(iteration_range)
        n_trees = trees.stop - trees.start
        with _choose_device(device, n_jobs, table, n_trees) as chosen:
            packed = self._forest(trees, table.is_sparse, chosen)

            def apply_block(rows: slice) -> Array:
                leaves = chosen.xp.empty((n_trees, rows.stop - rows.start), np.int32)
                if packed:
                    chosen.find_leaves(packed, forest.read_rows(table, rows, chosen), leaves)
                return leaves

            return self._collect(apply_block, X, table, (n_trees,), np.int32, n_trees, chosen)

    def feature_importances(self, kind: str = "gain") -> np.ndarray:
        """Each column's share of the splits, in the rounds up to `best_iteration`.

        Parameters
        ----------
        kind : {"gain", "cover", "splits"}, default="gain"
            A split counts for its reduction of the loss, for its rows' hessians, or for one.

        Returns
        -------
        float64 array of shape (n_features,)
            It sums to 1, or is all zero if no tree has a split.
        """
        check_choice("kind", kind, ("gain", "cover", "splits"))
        totals = np.zeros(self._schema.n_features)
        for tree in self._used_trees:
            splits = tree.feature != LEAF
            amounts = 1.0 if kind == "splits" else getattr(tree, kind)[splits]
            np.add.at(totals, tree.feature[splits], amounts)
        return totals / (math.fsum(totals) or 1.0)

    def trees_to_dataframe(self) -> "pandas.DataFrame":
        """List the nodes, tree by tree, root first.

        Returns
        -------
        pandas.DataFrame
            Its columns are `tree`, `round`, `output`, `node`, `depth`, `feature` (a name, or a
            position if the columns had no names), `threshold` (lower values go left), `categories`
            (those that go left), `missing_left`, `left`, `right`, `gain`, `count` (training rows),
            `cover` (their hessians) and `value` (what the node adds if it is a leaf). What does not
            apply is null.
        """
        return trees_to_dataframe(self)

    def to_xgboost(self, *, category_codes: bool = False) -> "xgboost.Booster":
        """The rounds up to `best_iteration` as an XGBoost model, for tools that read those.

        Parameters
        ----------
        category_codes : bool, default=False
            Leave out the table by which XGBoost matches a frame's categories, which Treelite
            refuses. The model then takes only codes: positions in `attr("categories")`.

        Returns
        -------
        xgboost.Booster

        Warns
        -----
        UserWarning
            For what XGBoost cannot hold, such as thresholds that are too fine for float32.
        """
        return to_xgboost(self, check_flag("category_codes", category_codes))

    def save(self, path: Location) -> None:
        """Write the model to a JSON file, atomically and exact to the bit.

        Parameters
        ----------
        path : str or path
            A local file in a folder that exists, or an fsspec URL.
        """
        model_file.write(self, path)

    @classmethod
    def load(cls, path: Location) -> Self:
        """Read a file that `save` wrote, or a checkpoint's trees, of this or an earlier release.

        Parameters
        ----------
        path : str or path
            A local file or an fsspec URL; or a `checkpoint_dir` that holds one checkpoint.

        Returns
        -------
        Booster

        Raises
        ------
        ValueError
            If the file is damaged, is not a gpugbm model, or has a newer format.
        """
        return model_file.read(cls, path)

    def _to_document(self) -> dict[str, Any]:
        return model_file.to_document(self)

    @classmethod
    def _from_document(cls, document: Any) -> Self:
        return model_file.from_document(cls, document)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold the versioned document, so that they open in later releases."""
        return self._to_document()

    def __setstate__(self, document: dict[str, Any]) -> None:
        vars(self).update(vars(self._from_document(document)))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _tree_range(self, iteration_range: Any) -> slice:
        if iteration_range is None:
            return slice(0, len(self._used_trees))
        try:
            start, stop = map(operator.index, iteration_range)
        except (TypeError, ValueError):
            raise TypeError(
                f"iteration_range must be two integers, (start, stop), not {iteration_range!r}."
            ) from None
        if not 0 <= start < stop <= self.n_rounds:
            raise ValueError(
                f"iteration_range needs 0 <= start < stop <= {self.n_rounds}, the number of "
                f"rounds, but is {iteration_range!r}. Pass None for all rounds up to the best."
            )
        return slice(start * self.n_outputs, stop * self.n_outputs)

    def _start(self, base_margin: Any, X: Any, table: Table) -> Callable[[slice], Array]:
        """Gives the raw scores that a block of rows starts from, for broadcasting."""
        margin = None if base_margin is None else self._read_margin(base_margin, X, table)
        if text := self._explain_margin(margin is not None):
            warn(text)
        return lambda rows: self._base_score[:, None] if margin is None else margin[:, rows]

    def _read_margin(self, base_margin: Any, X: Any, table: Table) -> Array:
        check_same_order(X, "base_margin", base_margin)
        margin = PerRow("base_margin", base_margin, table.n_rows).finite_numbers(None)
        if len(margin) != self.n_outputs:
            raise ValueError(
                f"base_margin needs a column for each of the model's {self.n_outputs} outputs, "
                f"but has {len(margin)}."
            )
        return margin

    def _collect(
        self,
        compute: Callable[[slice], Array],
        X: Any,
        table: Table,
        shape: tuple[int, ...],
        dtype: type,
        walks_per_row: int,
        device: Device,
    ) -> Array:
        """Blocks of [*shape, n_rows], as one of [n_rows, *shape] that lies where X seems to."""
        on_gpu = table.on_gpu and not is_proxy(X)
        xp = array_module(on_gpu)
        move = xp.asarray if on_gpu else to_host
        result = xp.empty((table.n_rows, *shape), dtype)
        rows_last = result.transpose(*range(1, result.ndim), 0)

        def fill(rows: slice) -> None:
            rows_last[..., rows] = move(compute(rows))

        width = max(math.prod(shape), self.n_outputs)
        forest.map_blocks(fill, table, width, walks_per_row, device)
        for text in self._explain_mismatches(table.mismatches()):
            warn(text)
        return result

    def _forest(self, trees: slice, sparse: bool, device: Device) -> Forest | None:
        if not self._trees:
            return None
        packed = self._sparse_forest if sparse else self._dense_forest
        return forest.moved(forest.select_trees(packed, trees), device)

    @cached_property
    def _dense_forest(self) -> Forest:
        return forest.pack(self._trees, sparse=False)

    @cached_property
    def _sparse_forest(self) -> Forest:
        return forest.pack(self._trees, sparse=True)

    @cached_property
    def _explainer(self) -> contributions.Explainer:
        return contributions.prepare(self._trees)


def _choose_device(request: str, n_jobs: int | None, table: Table, walks_per_row: int) -> Device:
    if request == "auto" and not table.on_gpu and table.n_rows * walks_per_row < _LEAST_GPU_WALKS:
        request = "cpu"
    return select_device(request, n_jobs, own_stream=False)
