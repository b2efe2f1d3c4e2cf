"""Pictures of a model. They need matplotlib, which is imported only to draw one."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpugbm.booster import booster_of, model_of
from gpugbm.checks import check_choice, check_integer
from gpugbm.data.schema import Schema
from gpugbm.model.tree import LEAF, Tree, count_codes_below

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Users' text is shown as it is, never read as TeX.
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_BRANCHES = 128
_LAST_DATE = 253402300800  # seconds from 1970 to the year 10000


def plot_learning_curves(
    model: Any, *, metric: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw a metric against the round, with a line for each eval set.

    Parameters
    ----------
    model : estimator
        An estimator that was fitted with an `eval_set`.
    metric : str, optional
        A name in `model.evals_result_`. The default is the last.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    best = booster_of(model).best_iteration
    history = getattr(model, "evals_result_", None)
    if not history:
        raise ValueError("Learning curves need an estimator that was fitted with an eval_set.")
    metrics = list(dict.fromkeys(name for by_metric in history.values() for name in by_metric))
    metric = check_choice("metric", metrics[-1] if metric is None else metric, metrics)

    ax = ax or _new_axes(6.4, 4.0)
    lines, labels = [], []
    for name, by_metric in history.items():
        if values := by_metric.get(metric):
            lines += ax.plot(values, marker="o" if len(values) == 1 else "")
            labels.append(_shorten(name))
    if best is not None:
        lines.append(ax.axvline(best, color="0.4", linestyle="--", linewidth=1))
        labels.append(f"best round ({best})")
    for text in ax.legend(lines, labels, frameon=False).get_texts():
        text.set(**_PLAIN_TEXT)
    ax.set_xlabel("round")
    ax.set_ylabel(_shorten(metric), **_PLAIN_TEXT)
    ax.locator_params(axis="x", integer=True)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plot_importances(
    model: Any, *, kind: str = "gain", max_features: int = 20, ax: "Axes | None" = None
) -> "Axes":
    """Draw the most important columns as bars.

    Parameters
    ----------
    model : Booster or fitted estimator
    kind : {"gain", "cover", "splits"}, default="gain"
        As in `Booster.feature_importances`.
    max_features : int, default=20
        The maximum number of bars to draw.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    booster = booster_of(model)
    shares = booster.feature_importances(kind)
    shown = np.argsort(-shares, kind="stable")[: check_integer("max_features", max_features, 1)]

    ax = ax or _new_axes(6.4, 1.0 + 0.28 * len(shown))
    positions = range(len(shown))
    ax.bar_label(
        ax.barh(positions, shares[shown]), fmt="{:.1%}", padding=3, fontsize="small", **_PLAIN_TEXT
    )
    ax.set_yticks(
        positions,
        [_column_name(model_of(booster).schema, column) for column in shown],
        **_PLAIN_TEXT,
    )
    ax.set_ylim(len(shown) - 0.4, -0.6)
    ax.set_xlim(0, 1.12 * shares.max() or 1)
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    left_out = f" (top {len(shown)} of {len(shares):,} columns)" * (len(shown) < len(shares))
    ax.set_xlabel(f"share of {kind}{left_out}")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plot_tree(
    model: Any, tree: int = 0, *, max_depth: int | None = 3, ax: "Axes | None" = None
) -> "Axes":
    """Draw one tree, from its root at the left to its leaves at the right.

    Parameters
    ----------
    model : Booster or fitted estimator
    tree : int, default=0
        The tree's number in `Booster.trees_to_dataframe`.
    max_depth : int or None, default=3
        The levels of splits to draw. Deeper branches are folded.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure, sized for the tree.

    Returns
    -------
    matplotlib.axes.Axes
    """
    trained = model_of(booster_of(model))
    drawn = trained.trees[check_integer("tree", tree, 0, len(trained.trees) - 1)]
    if max_depth is not None:
        check_integer("max_depth", max_depth, 1)
    positions = _lay_out(drawn, max_depth)
    width, height = np.max(list(positions.values()), axis=0) + 1
    if height > _MAX_BRANCHES:
        raise ValueError(f"{height:,.0f} branches are too many to read. Pass a lower max_depth.")

    ax = ax or _new_axes(2.7 * width, 0.3 + 0.55 * height)
    for node, (x, y) in positions.items():
        left = int(drawn.left[node])
        if left in positions:
            text, color = _split_text(drawn, node, trained.schema), "#eef2f7"
            for child, answer in ((left, "yes"), (left + 1, "no")):
                takes_missing = drawn.missing_left[node] == (child == left)
                _draw_branch(
                    ax, (x, y), positions[child], answer + ", missing" * bool(takes_missing)
                )
        elif left == LEAF:
            value = drawn.value[node]
            text, color = f"{value:+.4g}", "#fbe3d5" if value > 0 else "#d6e8f7"
        else:
            text, color = "more splits", "white"
        box = {"boxstyle": "round,pad=0.35", "facecolor": color, "edgecolor": "0.6"}
        text += f"\n{drawn.count[node]:,} rows"
        ax.text(x, y, text, ha="center", va="center", fontsize=8, bbox=box, **_PLAIN_TEXT)
    ax.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    ax.set_axis_off()
    return ax


def _lay_out(tree: Tree, max_depth: int | None) -> dict[int, tuple[int, float]]:
    """The position of each node to draw, as (depth, height).

    Leaves and folded branches have the heights 0, 1, 2, ... from the leftmost on, and a split lies
    midway between its children. A root with two leaves gives {0: (0, 0.5), 1: (1, 0), 2: (1, 1)}.
    """
    heights: dict[int, float] = {}
    depths, stack = {}, [(0, 0)]
    while stack:
        node, depth = stack.pop()
        depths[node] = depth
        if tree.feature[node] == LEAF or depth == max_depth:
            heights[node] = float(len(heights))
        else:
            stack += [(int(tree.left[node]) + side, depth + 1) for side in (1, 0)]
    for node in sorted(depths.keys() - heights.keys(), reverse=True):
        heights[node] = (heights[tree.left[node]] + heights[tree.left[node] + 1]) / 2
    return {node: (depth, heights[node]) for node, depth in depths.items()}


def _draw_branch(ax: "Axes", start: tuple[int, float], end: tuple[int, float], label: str) -> None:
    fork = start[0] + 0.45
    ax.plot([start[0], fork, fork, end[0]], np.repeat([start[1], end[1]], 2), "0.6", linewidth=1)
    rise = 1 if end[1] < start[1] else -1
    ax.annotate(
        label,
        (fork + 0.08, end[1]),
        (0, 6 * rise),
        textcoords="offset points",
        ha="right",
        va="center",
        fontsize=7,
        color="0.3",
    )


def _split_text(tree: Tree, node: int, schema: Schema) -> str:
    """The condition that holds for the rows that go left, such as "age < 30"."""
    column, threshold = int(tree.feature[node]), float(tree.threshold[node])
    name = _column_name(schema, column)
    if node in tree.categories:
        values = [schema.categories[column][code] for code in tree.categories[node]]
        more = f", +{len(values) - 3:,}" * (len(values) > 3)
        return _wrapped(
            name, f"in {{{', '.join(_shorten(value, 8) for value in values[:3])}{more}}}"
        )
    if threshold == -np.inf:
        return _wrapped(name, "is missing")
    if order := schema.orders.get(column):
        category = order[count_codes_below(threshold, len(order) - 1)]  # the first that goes right
        if schema.kind(column) in ("text", "number"):
            return _wrapped(name, f"< {_shorten(category, 20)}")
        threshold = category  # a time, in seconds
    if schema.kind(column) == "datetime" and abs(threshold) < _LAST_DATE:
        moment = str(np.datetime64(int(np.ceil(threshold)), "s"))
        return _wrapped(name, f"< {moment.removesuffix('T00:00:00')}")
    digits = 6 + 6 * (abs(threshold) >= 1e5)  # Show identifiers, and dates like 20180131, in full.
    return _wrapped(name, f"< {threshold:.{digits}g}" + " s" * (schema.kind(column) == "timedelta"))


def _wrapped(name: str, condition: str) -> str:
    return name + (" " if len(name) + len(condition) < 26 else "\n") + condition


def _column_name(schema: Schema, column: int) -> str:
    return f"x{column}" if schema.names is None else _shorten(schema.names[column])


def _shorten(value: object, max_length: int = 28) -> str:
    """One line of printable text. It cuts out the middle: names often differ only at the end."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    )


def _new_axes(width: float, height: float) -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
