"""The best constant on top of a base margin.

Trees alone would take many rounds to reach it, as their steps are shrunk and bounded: with one
event in 10,000 units of exposure, it lies nine units of log-rate from zero.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.shard import Shard
from gpugbm.data.sums import exact_sum
from gpugbm.model import forest
from gpugbm.model.links import to_target_scale
from gpugbm.model.tree import Tree
from gpugbm.objectives import Objective, count_outputs
from gpugbm.objectives.base import class_totals, safe_log
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.losses import Loss

_MOST_PASSES, _TOLERANCE = 50, 1e-4  # the trees mend what is left


def grow_with_intercepts(
    grow: Callable[[], tuple[Tree, ...]],
    objective: Objective,
    shard: Shard,
    scores: Array,
    device: Device,
    collective: Collective,
) -> tuple[Tree, ...]:
    """The first round, whose leaves carry the intercepts, as a margin replaces the base score."""
    intercepts = _fit_intercepts(objective, shard, device, collective)
    scores += device.asarray(intercepts[:, None])
    trees = tuple(
        replace(tree, value=tree.value + intercept)
        for tree, intercept in zip(grow(), intercepts, strict=True)
    )
    # The scores must be rounded as a resumed fit, or a prediction, would round them.
    scores[...] = device.asarray(shard.base_margin)
    forest.add_scores(trees, shard.tables, scores, device)
    return trees


def _fit_intercepts(
    objective: Objective, shard: Shard, device: Device, collective: Collective
) -> np.ndarray:
    """One for each output. A collective call, with the same bits on any layout."""
    if objective.name == "custom":
        return np.zeros(count_outputs(shard))
    margin = device.asarray(shard.base_margin)
    weight = device.xp.ones(shard.n_rows) if shard.weight is None else shard.weight
    if objective.link == "identity":
        return objective.base_score(
            replace(shard, target=shard.target - margin), device, collective
        )
    if objective.link != "exp":
        return _of_classes(shard, margin, weight, device, collective)

    def log_total(factors: Array, exponents: Array) -> float:
        """log(sum(factors * exp(exponents))), without overflow."""
        top = max(collective.allgather(float(exponents.max()) if shard.n_rows else -math.inf))
        total = exact_sum(factors * device.exp(exponents - top), collective)
        return top + safe_log(np.array([total])).item()

    # Where the gradients of the Tweedie deviance add up to zero.
    power = 1.0 if objective.loss == Loss.POISSON else objective.parameter
    return np.array(
        [
            log_total(weight * target, (1 - power) * line) - log_total(weight, (2 - power) * line)
            for target, line in zip(shard.target, margin, strict=True)
        ]
    )


def _of_classes(
    shard: Shard, margin: Array, weight: Array, device: Device, collective: Collective
) -> np.ndarray:
    """Iterative scaling: shift each class by the log of its observed over its expected weight.

    It never overshoots, and one pass is exact if the margins are all alike.
    """
    is_binary = len(margin) == 1
    if is_binary:
        margin = device.xp.concatenate([device.xp.zeros_like(margin), margin])
    observed = class_totals(shard, len(margin), device, collective)
    commonest, wanted = observed.argmax(), safe_log(observed / observed.max())
    shifts = np.zeros(len(margin))
    for _ in range(_MOST_PASSES):
        chances = to_target_scale("softmax", margin + device.asarray(shifts[:, None]), device)
        expected = safe_log(np.array([exact_sum(line * weight, collective) for line in chances]))
        steps = wanted - (expected - expected[commonest])
        shifts += steps
        if abs(steps).max() < _TOLERANCE:
            break
    return shifts[1:] - shifts[0] if is_binary else shifts
