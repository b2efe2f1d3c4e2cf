import io
from types import SimpleNamespace

import numpy as np
import pytest

import gpugbm
from gpugbm.data.schema import Schema
from gpugbm.model.tree import LEAF
from tests.forests import finish_tree, random_booster

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
from matplotlib import pyplot  # noqa: E402

BAD_TEX = r"$\no^$"  # drawing it fails unless it stays text


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def drawn(ax):
    ax.figure.savefig(io.BytesIO(), dpi=30)
    return ax


def test_learning_curves_show_each_set_and_the_best_round():
    history = {"_train": {"mae": [5, 4, 3], BAD_TEX: [3, 2, 1]}, BAD_TEX: {BAD_TEX: [4, 2, 3]}}
    model = SimpleNamespace(
        booster_=random_booster(rounds=3, best_iteration=1), evals_result_=history
    )
    ax = drawn(gpugbm.plot_learning_curves(model))
    assert [line.get_xydata().tolist() for line in ax.lines[:2]] == [
        [[0, 3], [1, 2], [2, 1]],
        [[0, 4], [1, 2], [2, 3]],
    ]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["_train", BAD_TEX, "best round (1)"]
    assert gpugbm.plot_learning_curves(model, metric="mae").get_ylabel() == "mae"
    with pytest.raises(ValueError, match="metric must be one of 'mae'"):
        gpugbm.plot_learning_curves(model, metric="auc")
    with pytest.raises(ValueError, match="eval_set"):
        gpugbm.plot_learning_curves(model.booster_)


def test_importances_come_largest_first():
    booster = random_booster(schema=Schema(5, tuple(f"{BAD_TEX}{i}" for i in range(5))))
    shares = booster.feature_importances("cover")
    given = pyplot.subplots()[1]
    ax = drawn(gpugbm.plot_importances(booster, kind="cover", max_features=3, ax=given))
    assert ax is given
    assert [bar.get_width() for bar in ax.patches] == sorted(shares, reverse=True)[:3]
    assert ax.get_yticklabels()[0].get_text() == f"{BAD_TEX}{shares.argmax()}"


def test_a_split_of_ordered_categories_names_the_first_that_goes_right():
    schema = Schema(2, ("size", "day"), kinds={1: "datetime"}, orders={0: (*"SML",), 1: (0, 86400)})
    tree = finish_tree(
        np.random.default_rng(0),
        feature=[0, 0, 1, LEAF, LEAF, LEAF, LEAF],
        threshold=[1.5, 1, 0.5, 0, 0, 0, 0],
        left=[1, 3, 5, LEAF, LEAF, LEAF, LEAF],
        categories={},
    )
    texts = drawn(gpugbm.plot_tree(random_booster(schema=schema, trees=[tree]))).texts
    first_lines = {text.get_text().split("\n")[0] for text in texts}
    assert {"size < L", "size < M", "day < 1970-01-02"} <= first_lines


def test_a_tree_states_its_splits_in_the_datas_terms():
    schema = Schema(3, (BAD_TEX, "seen", "a\nb"), {0: ("$x$", "y", "z")}, {1: "datetime"})
    tree = finish_tree(
        np.random.default_rng(0),
        feature=[0, 1, 2, LEAF, LEAF, LEAF, LEAF],
        threshold=[0, 86400, -np.inf, 0, 0, 0, 0],
        left=[1, 3, 5, LEAF, LEAF, LEAF, LEAF],
        categories={0: np.array([0, 2], np.int32)},
    )
    booster = random_booster(schema=schema, trees=[tree])

    def first_lines(**options):
        texts = drawn(gpugbm.plot_tree(booster, **options)).texts
        return {text.get_text().split("\n")[0] for text in texts}

    splits = {BAD_TEX + " in {$x$, z}", "seen < 1970-01-02", r"a\nb is missing"}
    assert splits | {f"{value:+.4g}" for value in tree.value[3:]} <= first_lines()
    folded = first_lines(max_depth=1)
    assert "more splits" in folded and len(splits & folded) == 1


def test_a_model_without_splits_can_be_drawn():
    stump = random_booster(depth=0)
    assert len(drawn(gpugbm.plot_tree(stump)).texts) == 1
    assert len(drawn(gpugbm.plot_importances(stump)).patches) == 5


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(ValueError, match="tree must be from 0 to 4"):
        gpugbm.plot_tree(random_booster(), 5)
    with pytest.raises(ValueError, match="lower max_depth"):
        gpugbm.plot_tree(random_booster(rounds=1, depth=14), max_depth=None)
    with pytest.raises(TypeError, match="fitted gpugbm estimator"):
        gpugbm.plot_importances(object())
