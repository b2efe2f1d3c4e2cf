"""What eval sets are measured by. A value has the same bits on any device and any cluster.

base.py         `MetricSpec`, which describes a metric, and `EvalData`, which it is given
registry.py     turns `eval_metric` into those, and checks them; a new metric is entered here
means.py        the metrics that are a mean over rows: the objectives' losses, RMSE, accuracy, ...
auc.py          ROC AUC and average precision
query_means.py  the base of a ranker's metrics, ndcg.py and mean_average_precision.py
ties.py         finds runs of tied predictions, for the metrics that sort
custom.py       `Metric`, which wraps a user's function
"""

from gpugbm.metrics.base import EvalData, MetricSpec
from gpugbm.metrics.custom import Metric
from gpugbm.metrics.registry import check_metrics, deciding_metric, resolve_metrics

__all__ = [
    "EvalData",
    "Metric",
    "MetricSpec",
    "check_metrics",
    "deciding_metric",
    "resolve_metrics",
]
