"""What can be measured on an eval set. Each score has the same bits on any device and layout."""

from gpugbm.metrics.catalogue import resolve_metrics
from gpugbm.metrics.custom import Metric
from gpugbm.metrics.sample import Measure, Sample

__all__ = ["Measure", "Metric", "Sample", "resolve_metrics"]
