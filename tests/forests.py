"""Random models, and the slow, obvious way to predict with them."""

import numpy as np

from gpugbm.booster import Booster
from gpugbm.data.schema import Schema
from gpugbm.model.model import Model
from gpugbm.model.tree import LEAF, Tree
from gpugbm.objectives.links import LINKS

# Rows and thresholds both draw from these, so that rows often lie exactly on a threshold.
ORDINARY = np.array([-2.5, -1.0, -0.25, 0.0, 0.5, 1.0, 3.0])
AWKWARD = np.array([-np.inf, -1e300, -0.0, 1e-45, 5e-324, 0.1, 20180130, 20180131, 1e39, np.inf])


def random_tree(rng, schema, depth, values=ORDINARY, split_chance=0.8):
    feature, threshold, left, categories, depths = [], [], [], {}, [0]
    for node, node_depth in enumerate(depths):
        splits = node_depth < depth and (node == 0 or rng.random() < split_chance)
        column = int(rng.integers(schema.n_features)) if splits else LEAF
        feature.append(column)
        left.append(len(depths) if splits else LEAF)
        threshold.append(rng.choice(values) if splits and column not in schema.categories else 0.0)
        if splits:
            depths += [node_depth + 1] * 2
        if column in schema.categories:
            listed = rng.random(len(schema.categories[column])) < 0.5
            categories[node] = np.flatnonzero(listed).astype(np.int32)
    return finish_tree(rng, feature, threshold, left, categories)


def chain_tree(rng, n_features, depth):
    """Each split peels off a leaf on its left; only high values go all the way down."""
    feature, left = np.full((2, 2 * depth + 1), LEAF)
    threshold = np.zeros(2 * depth + 1)
    splits = np.arange(0, 2 * depth, 2)
    feature[splits], left[splits] = np.arange(depth) % n_features, splits + 1
    threshold[splits] = np.linspace(-3, 1, depth)
    return finish_tree(rng, feature, threshold, left, {})


def finish_tree(rng, feature, threshold, left, categories):
    feature, left = np.array(feature, np.int32), np.array(left, np.int32)
    splits = feature != LEAF
    count = rng.integers(1, 50, len(left))
    cover = rng.integers(1, 64, len(left)) / 4
    for node in np.flatnonzero(splits)[::-1]:
        count[node] = count[left[node]] + count[left[node] + 1]
        cover[node] = cover[left[node]] + cover[left[node] + 1]
    return Tree(
        feature=feature,
        threshold=np.array(threshold, np.float64),
        missing_left=splits & (rng.random(len(left)) < 0.5),
        left=left,
        value=rng.normal(size=len(left)),
        gain=rng.random(len(left)) * splits,
        count=count,
        cover=cover,
        categories=categories,
    )


def random_booster(seed=0, *, schema=None, rounds=5, outputs=1, depth=4, values=ORDINARY, **fields):
    rng = np.random.default_rng(seed)
    schema = schema or Schema(5)
    defaults = {
        "objective": "squared_error",
        "objective_setting": None,
        "base_score": rng.normal(size=outputs),
        "trees": [random_tree(rng, schema, depth, values) for _ in range(rounds * outputs)],
    }
    link = LINKS[fields.pop("link", "identity")]
    return Booster(Model(schema, link=link, **defaults | fields))


def random_rows(schema, n_rows, values=ORDINARY, seed=1):
    """A tenth is missing. A categorical column holds codes."""
    rng = np.random.default_rng(seed)
    X = rng.choice(values, (n_rows, schema.n_features))
    for column, categories in schema.categories.items():
        X[:, column] = rng.integers(len(categories), size=n_rows)
    X[rng.random(X.shape) < 0.1] = np.nan
    return X


def coded_schema(n_features=5, **fields):
    """Columns 1 and 3 are categorical, and each category is its own code."""
    return Schema(n_features, categories={1: tuple(range(4)), 3: tuple(range(150))}, **fields)


def child_for(tree, node, row):
    value = float(row[tree.feature[node]])
    if np.isnan(value):
        goes_left = tree.missing_left[node]
    elif node in tree.categories:
        goes_left = value in tree.categories[node]
    else:
        goes_left = value < tree.threshold[node]
    return int(tree.left[node]) + (not goes_left)


def walked_leaves(trees, X):
    leaves = np.zeros((len(X), len(trees)), np.int32)
    for row, index in np.ndindex(leaves.shape):
        node = 0
        while trees[index].feature[node] != LEAF:
            node = child_for(trees[index], node, X[row])
        leaves[row, index] = node
    return leaves


def walked_scores(trees, X, start):
    """[n_rows, n_outputs], from a start of that shape or of one row."""
    scores = np.zeros((len(X), 1)) + start
    for index, leaves in enumerate(walked_leaves(trees, X).T):
        scores[:, index % scores.shape[1]] += trees[index].value[leaves]
    return scores
