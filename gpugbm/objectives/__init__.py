"""The losses that a fit can minimise: a class for each, listed in `registry.py`."""

from gpugbm.objectives.base import Objective
from gpugbm.objectives.registry import resolve_objective
from gpugbm.objectives.settings import Huber, Quantile, Tweedie

__all__ = ["Huber", "Objective", "Quantile", "Tweedie", "resolve_objective"]
