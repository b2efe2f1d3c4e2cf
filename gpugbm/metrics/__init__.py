"""What can be measured on an eval set. Each score has the same bits on any device and layout."""

from gpugbm.metrics.base import EvalData, MetricSpec
from gpugbm.metrics.custom import Metric
from gpugbm.metrics.registry import resolve_metrics

__all__ = ["EvalData", "Metric", "MetricSpec", "resolve_metrics"]
