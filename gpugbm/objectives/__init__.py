"""The losses that a fit can minimise, with a class for each.

base.py      `Objective`, which says what such a class holds
registry.py  the table of them all
links.py     the link functions
settings.py  `Quantile`, `Huber`, `Tweedie` and `AFT`, by which users give an objective its setting
custom.py    the objective that calls a user's function

Each other file holds one loss, or one family of losses.
"""

from gpugbm.objectives.base import Objective
from gpugbm.objectives.registry import resolve_objective
from gpugbm.objectives.settings import AFT, Huber, Quantile, Tweedie

__all__ = ["AFT", "Huber", "Objective", "Quantile", "Tweedie", "resolve_objective"]
