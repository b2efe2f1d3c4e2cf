"""Slow, obvious twins of the cuts and the grower. They share no code with the product."""

import heapq
import itertools
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np


def reference_cuts(column, max_bin, weights=None):
    """From a plain sort of all rows. `weights` are whole numbers."""
    column = np.asarray(column, np.float64) + 0.0
    weights = np.ones(len(column), int) if weights is None else weights
    present = ~np.isnan(column)
    n_bins = 255 if max_bin == 256 and not present.all() else max_bin
    values, inverse = np.unique(column[present], return_inverse=True)
    mass = np.bincount(inverse, weights[present]).astype(int)

    def quantiles(mass, n):
        running = np.cumsum(mass)
        return {int(np.argmax(running * n >= k * running[-1])) for k in range(1, n) if running[-1]}

    if len(values) <= n_bins:
        tops = set(range(len(values) - 1))
    else:
        heavy = np.flatnonzero(mass * n_bins > 4 * mass.sum())
        light = mass.copy()
        light[heavy] = 0
        tops = quantiles(light, n_bins - 2 * len(heavy)) | set(heavy) | set(heavy - 1)
        tops = {min(top, len(values) - 2) for top in tops if top >= 0}
    cuts = []
    for top in sorted(tops):
        low, high = float(values[top]), float(values[top + 1])
        middle = low / 2 + high / 2
        cuts.append(middle if low < middle <= high else high)
    return np.array(cuts)


@dataclass
class Node:
    rows: np.ndarray
    depth: int
    bounds: tuple
    used: frozenset = frozenset()
    weight: Fraction = Fraction(0)
    split: tuple | None = None  # gain, feature, threshold, missing_left
    children: list = field(default_factory=list)


@dataclass
class ReferenceGrower:
    """Tries every split on every row, in exact fractions. Gradients and hessians are integers."""

    X: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    max_bin: int = 256
    max_depth: int | None = 6
    max_leaves: int | None = None
    grow_policy: str = "depthwise"
    min_child_weight: float = 1
    min_samples_leaf: int | None = None
    min_split_loss: float = 0
    reg_lambda: float = 1
    reg_alpha: float = 0
    max_delta_step: float | None = None
    monotone_constraints: list | None = None
    interaction_constraints: list | None = None

    def grow(self):
        """The nodes, breadth first."""
        self.cuts = [reference_cuts(column, self.max_bin) for column in self.X.T]
        limit = Fraction(self.max_delta_step or 10**30)
        root = self.open(np.arange(len(self.X)), 0, (-limit, limit), (-limit, limit), frozenset())
        waiting, arrivals, n_leaves, fresh = [], itertools.count(), 1, [root]
        while n_leaves < (self.max_leaves or np.inf):
            for node in fresh:
                if node.split:
                    priority = -node.split[0] if self.grow_policy == "lossguide" else 0
                    heapq.heappush(waiting, (priority, next(arrivals), node))
            if not waiting:
                break
            fresh = self.divide(heapq.heappop(waiting)[-1])
            n_leaves += 1
        nodes = [root]
        for node in nodes:
            nodes += node.children
        return nodes

    def leaf(self, rows, bounds):
        gradient, alpha = int(self.gradient[rows].sum()), Fraction(self.reg_alpha)
        curvature = int(self.hessian[rows].sum()) + Fraction(self.reg_lambda)
        weight = -int(np.sign(gradient)) * max(abs(gradient) - alpha, 0) / curvature
        weight = min(max(weight, bounds[0]), bounds[1])
        return weight, -(2 * gradient * weight + curvature * weight**2 + 2 * alpha * abs(weight))

    def sides(self, rows, feature, threshold, missing_left):
        values = self.X[rows, feature].astype(np.float64)
        left = np.where(np.isnan(values), missing_left, values < threshold)
        return rows[left], rows[~left]

    def direction(self, feature):
        return self.monotone_constraints[feature] if self.monotone_constraints else 0

    def open(self, rows, depth, parent_bounds, bounds, used):
        node = Node(rows, depth, bounds, used, self.leaf(rows, parent_bounds)[0])
        if depth == self.max_depth:
            return node
        best, own = Fraction(self.min_split_loss), self.leaf(rows, bounds)[1]
        for feature, cuts in enumerate(self.cuts):
            together, groups = used | {feature}, self.interaction_constraints
            if groups and len(together) > 1 and not any(together <= set(g) for g in groups):
                continue
            has_missing = np.isnan(self.X[rows, feature]).any()
            for threshold, missing_left in itertools.product([-np.inf, *cuts], [False, True]):
                sides = self.sides(rows, feature, threshold, missing_left)
                covers = [self.hessian[side].sum() for side in sides]
                if min(covers) < max(self.min_child_weight, 1e-9):
                    continue
                if min(map(len, sides)) < (self.min_samples_leaf or 0):
                    continue
                (left, left_score), (right, right_score) = (self.leaf(s, bounds) for s in sides)
                gain = left_score + right_score - own
                if gain > best and self.direction(feature) * (right - left) >= 0:
                    goes_left = missing_left if has_missing else covers[0] > covers[1]
                    best, node.split = gain, (gain, feature, threshold, goes_left)
        return node

    def divide(self, node):
        feature, (lower, upper) = node.split[1], node.bounds
        sides = self.sides(node.rows, *node.split[1:])
        middle = sum(self.leaf(side, node.bounds)[0] for side in sides) / 2
        halves = [(lower, middle), (middle, upper)]
        all_bounds = (
            halves[:: self.direction(feature)] if self.direction(feature) else [node.bounds] * 2
        )
        node.children = [
            self.open(side, node.depth + 1, node.bounds, bounds, node.used | {feature})
            for side, bounds in zip(sides, all_bounds, strict=True)
        ]
        return node.children
