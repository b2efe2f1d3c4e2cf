"""What a fit minimises."""

from gpugbm.objectives.base import Objective, count_outputs
from gpugbm.objectives.catalogue import resolve_objective
from gpugbm.objectives.settings import Huber, Quantile, Tweedie

__all__ = ["Huber", "Objective", "Quantile", "Tweedie", "count_outputs", "resolve_objective"]
