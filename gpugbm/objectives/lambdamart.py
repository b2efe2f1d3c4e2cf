"""LambdaMART: gradients that order the rows of each query for the best NDCG."""

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.queries import Queries, exponential_gain
from gpugbm.objectives.base import ComputeGradients, Objective
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.ranking import TRUNCATION_LEVEL, Lambdas, RankedRows


class LambdaMartLoss(Objective):
    """Its metric, NDCG, is no mean over rows, so it is in `metrics/ndcg.py` and not in `loss`."""

    name = "ndcg"
    task = "ranking"
    xgboost_objective = "rank:ndcg"
    fits_intercept = False
    is_pointwise = False
    scratch_bytes = 104  # five arrays that last, and eight in each round

    def check_target(self, target: Array) -> None:
        if target.size and not 0 <= float(target.min()) <= float(target.max()) <= 31:
            raise ValueError(
                "Relevance must be from 0 to 31, as a row's gain is 2 ** y - 1; y holds values "
                f"from {float(target.min()):g} to {float(target.max()):g}."
            )

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        return {}

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        """Only differences between scores decide an order, so any constant is as good as zero."""
        return np.zeros(1)

    def gradient_function(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        weight, lambda_mart = info.weight_or_empty(device), LambdaMart(info, device, collective)

        def compute(scores: Array, gradients: Array) -> None:
            gradient, hessian = lambda_mart(scores[0])
            device.store_gradients(gradient[None], hessian[None], weight, gradients)

        return compute


class LambdaMart:
    """Computes the gradients of one rank's rows. All ranks must make it, and call it, together."""

    def __init__(self, info: MetaInfo, device: Device, collective: Collective) -> None:
        self._queries = queries = Queries(info.qid, info.row_numbers(), device, collective)
        gains = exponential_gain(to_host(queries.gather(info.target[0])))
        self._gains = device.asarray(queries.normalize_gains(gains, TRUNCATION_LEVEL))
        self._discounts = device.asarray(queries.discounts(None))

    def __call__(self, row_scores: Array) -> tuple[Array, Array]:
        """Each row's float64 gradient and hessian at its raw score, before weights."""
        queries, device = self._queries, self._queries.device
        scores = queries.gather(row_scores)
        order = queries.sort_by_score(scores)
        scores = scores[order]
        # Relative to the query's best score, so that `exp` cannot overflow.
        odds = device.exp(scores - scores[queries.starts[:-1]][queries.query])
        lambdas = Lambdas(*device.xp.zeros((len(Lambdas._fields), len(order))))
        ranked = RankedRows(queries.starts, scores, odds, self._gains[order], self._discounts)
        device.compute_lambdas(ranked, queries.query, lambdas)
        places = queries.own_positions(order)
        return lambdas.gradient[places], lambdas.hessian[places]
