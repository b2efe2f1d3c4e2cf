"""From raw scores to the target's scale, with the same bits on both devices."""

from functools import reduce

from gpugbm_kernels.device import Array, Device

LINKS = ("identity", "logistic", "softmax", "exp")


def to_target_scale(link: str, scores: Array, device: Device) -> Array:
    """Predictions for float64 raw scores, both [n_outputs, n_rows]."""
    if link == "identity":
        return scores
    if link == "exp":
        return device.exp(scores)
    if link == "logistic":
        return 1.0 / (1.0 + device.exp(-scores))
    odds = device.exp(scores - scores.max(axis=0))
    # Class by class, as `sum` would add in an order of the device's choosing.
    odds /= reduce(device.xp.add, odds).copy()
    return odds
